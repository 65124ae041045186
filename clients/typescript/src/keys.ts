/** What the users of idempotency keys share. */

import { interval, sql, type Statement } from './driver.js';
import { Abandoned, Busy, Failed, Mismatch } from './errors.js';
import { positive } from './time.js';

export interface KeyOptions {
  /** Whose key it is, such as an account. */
  namespace?: string | undefined;
  /** What a repeat must match. */
  fingerprint?: string | undefined;
  /** A label for those who list keys. */
  kind?: string | undefined;
  /** How many seconds the answer is remembered. */
  ttl?: number | undefined;
}

export interface Result<T> {
  /** The answer after a trip through JSON, also for the call that did the work. */
  reply: T;
  /** Whether an earlier attempt did the work. */
  replayed: boolean;
}

export type Begun =
  | { outcome: 'new'; ticket: string; attempt: number }
  | {
      outcome: 'replay' | 'failed' | 'busy' | 'mismatch' | 'abandoned';
      ticket: null;
      reply: unknown;
      error: string;
      attempt: number;
    };

export function begin(
  key: string,
  { namespace, fingerprint, kind, ttl }: KeyOptions,
  { retry, lease, wait }: { retry: boolean; lease?: number; wait?: number | undefined },
): Statement {
  if (ttl !== undefined) positive('ttl', ttl);
  return sql`SELECT * FROM morphreg.idem_begin(${key}, ${fingerprint}, ${namespace}, ${kind}, ${retry}::boolean,
    lease => ${interval(lease)}::interval, ttl => ${interval(ttl)}::interval, wait => ${interval(wait)}::interval)`;
}

export function complete(ticket: string, json: string): Statement {
  return sql`SELECT morphreg.idem_complete(${ticket}, ${json}::jsonb) AS accepted`;
}

export function release(ticket: string): Statement {
  return sql`SELECT morphreg.idem_release(${ticket})`;
}

/** The earlier answer, or the error that says why there is none. */
export function replay<T>(begun: Exclude<Begun, { outcome: 'new' }>): Result<T> {
  switch (begun.outcome) {
    case 'replay':
      return { reply: begun.reply as T, replayed: true };
    case 'failed':
      throw new Failed(begun.error);
    case 'busy':
      throw new Busy('another attempt at this key is still running');
    case 'mismatch':
      throw new Mismatch('this key was used with another fingerprint');
    case 'abandoned':
      throw new Abandoned('an earlier attempt at this key gave no answer, and may have done the work', {
        hint: 'Pass recover, to find out what became of it.',
      });
  }
}
