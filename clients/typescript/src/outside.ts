import { interval, sql, type Statement } from './driver.js';
import { Busy, Failed, InvalidArgument, LeaseLost, NotDone } from './errors.js';
import { decode, encode } from './json.js';
import { begin, complete, release, replay, type Begun, type KeyOptions, type Result } from './keys.js';
import { leaseOf, runBlock, type Runtime } from './runtime.js';
import { Ticket } from './ticket.js';
import { backoff, notNegative, now, sleep } from './time.js';

/** When the ttl is over, even an abandoned key runs again, and nobody is asked. */
const DEFAULT_TTL = 30 * 86_400;

export interface Attempt {
  /** Counts from 1. */
  readonly attempt: number;
  /** Aborts when the work should stop. If the lease is lost, its reason is a LeaseLost. */
  readonly signal: AbortSignal;
}

export interface OutsideOptions<T> extends KeyOptions {
  /** Finds out what became of an abandoned attempt. Returns its answer, or throws NotDone to have the work done now. */
  recover?: ((attempt: Attempt) => T | PromiseLike<T>) | undefined;
  /** Seconds for which the key stays busy after its process has died. By default 30. */
  lease?: number | undefined;
  /** How many seconds to wait, in this process, for an attempt that is still running. By default none. */
  wait?: number | undefined;
  signal?: AbortSignal | undefined;
}

/** A NotDone that has left one call says nothing about the work of another, around it. */
const passedOn = new WeakSet<NotDone>();

function saysNotDone(error: unknown): error is NotDone {
  return error instanceof NotDone && !passedOn.has(error);
}

type Reserved = Extract<Begun, { outcome: 'new' }>;

function renew(ticket: string, lease: number): Statement {
  return sql`SELECT morphreg.renew(${ticket}, ${interval(lease)}::interval) AS renewed`;
}

/** Ends the lease now, so that the next call need not wait before it recovers. */
function abandon({ ticket }: Reserved): Statement {
  return renew(ticket, 1e-6);
}

/** For an attempt that did nothing. Releasing a takeover would also wipe out the doubt about the attempt before. */
function withdraw(reserved: Reserved): Statement {
  return reserved.attempt === 1 ? release(reserved.ticket) : abandon(reserved);
}

/** Gives the key its final answer. A repeat after a lost reply is refused, and then the key itself says whose it has. */
async function answer(runtime: Runtime, statement: Statement, lookup: Statement): Promise<void> {
  let tries = 0;
  await runtime.persist(
    async ({ query }) => {
      tries++;
      try {
        if ((await query<{ accepted: boolean }>(statement))[0]?.accepted) return;
      } catch (error) {
        if (!(error instanceof LeaseLost)) throw error;
      }
      const [key] = tries > 1 ? await query<{ waiting: boolean }>(lookup) : [];
      if (!key) {
        throw new LeaseLost('the work ended, but its key had been taken over or forgotten', { sqlstate: 'MR001' });
      }
      if (key.waiting) throw new Busy('the answer is waiting for a standby');
    },
    { urgent: true },
  );
}

export function runOutside<T>(
  runtime: Runtime,
  key: string,
  work: (attempt: Attempt) => T | PromiseLike<T>,
  options: OutsideOptions<T>,
): Promise<Result<T>> {
  const { recover, ttl = DEFAULT_TTL, wait = 0 } = options;

  const perform = async (ticket: Ticket, attempt: Attempt): Promise<Result<T>> => {
    if (recover && attempt.attempt > 1) {
      try {
        const reply = await recover(attempt);
        // A search that found nothing must neither pass for a charge nor cause a second one.
        if (reply === undefined || reply === null) {
          throw new InvalidArgument('recover must throw NotDone, or return more than null or undefined');
        }
        return { reply, replayed: true };
      } catch (error) {
        if (!saysNotDone(error)) throw error;
      }
      // That may have taken long, and someone else may be doing the work by now.
      if (!ticket.isLive()) ticket.lost.throwIfAborted();
      attempt.signal.throwIfAborted();
    }
    return { reply: await work(attempt), replayed: false };
  };

  return runtime.task('the key', { signal: options.signal }, async (signal) => {
    const lease = leaseOf(options);
    const statement = begin(key, { ...options, ttl }, { retry: recover !== undefined, lease });
    const lookup = (attempt: number, json: string | null, error: string | null) =>
      sql`SELECT state = 'in_flight' AS waiting FROM morphreg.idem_lookup(${key}, ${options.namespace})
        WHERE attempt = ${attempt}::bigint AND (state = 'in_flight' OR reply = ${json}::jsonb OR error = ${error})`;
    const deadline = now() + notNegative('wait', wait);

    for (let tries = 0; ; tries++) {
      const { row, sentAt } = await runtime.take<Begun>({
        statement,
        signal,
        undo: (row) => runtime.giveBack(withdraw(row as Reserved)),
        // A renewal waits until the transaction in doubt has ended, one way or the other.
        confirm: async (row) => {
          const [reply] = await runtime.call<{ renewed: boolean }>(renew((row as Reserved).ticket, lease), signal);
          return reply?.renewed === true;
        },
      });
      if (row.outcome === 'busy' && now() < deadline) {
        await sleep(Math.min(backoff(tries), deadline - now()), signal);
        continue;
      }
      if (row.outcome !== 'new') return replay(row);

      const ticket = new Ticket(row.ticket, lease, sentAt);
      let unanswered: Statement | undefined = withdraw(row);
      try {
        runtime.keep(ticket);
        if (!ticket.isLive()) continue;
        const { reply, replayed } = await runBlock(ticket, signal, (signal) => {
          unanswered = abandon(row);
          return perform(ticket, { attempt: row.attempt, signal });
        });
        // Even if the lease is lost: a late result is still the result, unless the key was taken over.
        const json = encode(reply);
        await answer(runtime, complete(row.ticket, json), lookup(row.attempt, json, null));
        unanswered = undefined;
        return { reply: decode(json) as T, replayed };
      } catch (error) {
        if (saysNotDone(error)) {
          passedOn.add(error);
          unanswered = release(row.ticket);
        } else if (error instanceof Failed) {
          const fail = sql`SELECT morphreg.idem_fail(${row.ticket}, ${error.message}) AS accepted`;
          await answer(runtime, fail, lookup(row.attempt, null, error.message));
          unanswered = undefined;
        }
        throw error;
      } finally {
        // A renewal that is on its way would undo the abandonment.
        const quiet = runtime.forget(ticket);
        if (unanswered) {
          await quiet;
          await runtime.giveBack(unanswered);
        }
      }
    }
  });
}
