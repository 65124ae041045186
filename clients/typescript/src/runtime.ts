/** What the client's methods stand on: its three connections, trying again, and taking and giving back tickets. */

import { inTransaction, row, sql, type Connection, type Statement } from './driver.js';
import { Busy, Closed, InvalidArgument, isPassing, LeaseLost, Timeout, WrongState } from './errors.js';
import { Heartbeat } from './heartbeat.js';
import { Link, type Connect, type JobOptions, type Session } from './link.js';
import type { Ticket } from './ticket.js';
import { at, atMost, backoff, following, notNegative, now, positive, sleep, unless } from './time.js';
import { Watcher } from './watcher.js';

/** Seconds that a task waits for its ticket to be given back. After that, it happens behind the task's back. */
const LINGER = 1;

export interface ClientOptions {
  /** Turns `morphreg.durable_leases` on or off for this client's tickets. By default the server decides. */
  durable?: boolean | undefined;
  /** Seconds without an answer after which a connection is replaced. By default 5. */
  responseTimeout?: number | undefined;
  /** Seconds for which a call keeps trying through an outage. By default 60. */
  retryFor?: number | undefined;
  /** Hears of the errors that the client rides out. */
  onError?: ((error: Error) => void) | undefined;
}

export interface WaitOptions {
  /** Seconds to wait before throwing Timeout; with 0, only asks. By default there is no limit. */
  timeout?: number | undefined;
  /** Ends the wait, and is passed on to the work. */
  signal?: AbortSignal | undefined;
}

export interface Taken<Row> {
  row: Row;
  /** A time before the lease began. */
  sentAt: number;
}

export interface Taking<Row> {
  statement: Statement;
  signal: AbortSignal;
  /** Undoes a call that nobody is waiting for any more, or whose commit is in doubt. */
  undo: (row: Row) => Promise<unknown>;
  /** Finds out whether a commit that is in doubt happened. Without it, the call is undone and made again. */
  confirm?: (row: Row) => Promise<boolean>;
}

export class Runtime {
  readonly #links: readonly Link[];
  readonly #calls: Link;
  readonly #heartbeat: Heartbeat;
  readonly #watcher: Watcher;
  readonly #responseTimeout: number;
  readonly #retryFor: number;
  readonly #onError: ClientOptions['onError'];
  readonly #closing = new AbortController();
  readonly #unfinished = new Set<Promise<unknown>>();

  constructor(connect: Connect, { durable, responseTimeout = 5, retryFor = 60, onError }: ClientOptions) {
    this.#responseTimeout = positive('responseTimeout', responseTimeout);
    this.#retryFor = notNegative('retryFor', retryFor);
    this.#onError = onError;
    const link = (background: boolean) => new Link(connect, { background, durable, responseTimeout });
    const [calls, beats, watches] = (this.#links = [link(false), link(true), link(true)] as const);
    this.#calls = calls;
    this.#heartbeat = new Heartbeat(beats, responseTimeout, this.report);
    this.#watcher = new Watcher(watches, responseTimeout, this.report);
  }

  readonly report = (error: unknown): void => {
    // On a stack of its own, so that a listener that throws cannot stop the heartbeat.
    if (!(error instanceof Closed)) queueMicrotask(() => this.#onError?.(error as Error));
  };

  /** Keeps the connections open until the promise settles. */
  track<T>(promise: Promise<T>): Promise<T> {
    this.#unfinished.add(promise);
    return promise.finally(() => this.#unfinished.delete(promise));
  }

  /** Runs a task. `signal` aborts with the caller's, or on closing; `waiting` also when the timeout is up. */
  task<T>(
    what: string,
    { timeout = Infinity, signal: callers }: WaitOptions,
    body: (signal: AbortSignal, waiting: AbortSignal) => Promise<T>,
  ): Promise<T> {
    const run = ({ signal }: AbortController) =>
      following([signal], async (waiting) => {
        // A timeout of 0 still allows for the question.
        const limit = notNegative('timeout', timeout) || this.#responseTimeout;
        const stop = at(now() + limit, () => waiting.abort(timedOut(what)));
        try {
          return await body(signal, waiting.signal);
        } finally {
          stop();
        }
      });
    return this.track(following([callers, this.#closing.signal], run));
  }

  /** Runs a job on the connection for calls until it works. It must be safe to repeat. */
  async persist<T>(job: (session: Session) => Promise<T>, options: JobOptions = {}): Promise<T> {
    return this.retry(() => this.#calls.run(job, options), options.signal);
  }

  async retry<T>(attempt: () => Promise<T>, signal?: AbortSignal): Promise<T> {
    let giveUpAt: number | undefined;
    for (let tries = 0; ; tries++) {
      try {
        return await attempt();
      } catch (error) {
        if (!isPassing(error) || now() >= (giveUpAt ??= now() + this.#retryFor)) throw error;
        if (!(error instanceof Busy)) this.report(error);
        await sleep(backoff(tries), signal);
      }
    }
  }

  /** A statement that is safe to repeat. It goes ahead of those that take something. */
  call<Row>(statement: Statement, signal?: AbortSignal): Promise<Row[]> {
    return unless(
      signal,
      this.persist(({ query }) => query<Row>(statement), { urgent: true, signal }),
    );
  }

  /** Takes a ticket in an explicit transaction, so that it is known even if the reply to COMMIT never comes. */
  async take<Row extends { ticket: string | null }>({
    statement,
    signal,
    undo,
    confirm,
  }: Taking<Row>): Promise<Taken<Row>> {
    const attempt = async (): Promise<Taken<Row>> => {
      let taken: Taken<Row> | undefined;
      const job = (session: Session) =>
        session.transaction(async (query) => {
          const sentAt = now();
          const [row] = (await query<Row>(statement)) as [Row];
          return (taken = { row, sentAt });
        });
      try {
        return await this.#calls.run(job, { signal });
      } catch (error) {
        if (!taken?.row.ticket) throw error;
        if (await confirm?.(taken.row).catch(() => false)) return taken;
        await undo(taken.row);
        throw error;
      }
    };

    const taking = this.retry(attempt, signal);
    try {
      return await unless(signal, taking);
    } catch (error) {
      const late = taking.then(
        ({ row }) => (row.ticket ? undo(row) : undefined),
        () => undefined,
      );
      this.track(late).catch(this.report);
      throw error;
    }
  }

  /** Keeps a ticket renewed, and watched if it can be. */
  keep(ticket: Ticket): void {
    this.#heartbeat.add(ticket);
    if (ticket.status !== undefined) this.#watcher.add(ticket);
  }

  /** Resolves when no renewal of the ticket is on its way. */
  forget(ticket: Ticket): Promise<void> {
    ticket.retire();
    this.#watcher.remove(ticket);
    return this.#heartbeat.remove(ticket);
  }

  /** Never fails, because a lease that cannot be given back lapses. Once closing, it tries just once. */
  giveBack(statement: Statement): Promise<unknown> {
    const attempt = () => this.#calls.run(({ query }) => query(statement), { urgent: true });
    const done = this.retry(attempt, this.#closing.signal).catch((error: unknown) => {
      if (error instanceof Closed) return attempt();
      throw error;
    });
    return atMost(LINGER, this.track(done.catch(this.report)));
  }

  async close(): Promise<void> {
    this.#closing.abort(new Closed('the client is closed'));
    while (this.#unfinished.size > 0) await Promise.allSettled(this.#unfinished);
    await Promise.all(this.#links.map((link) => link.close()));
  }
}

/** A shorter lease could be over each time that its ticket arrives. */
export function leaseOf({ lease = 30 }: { lease?: number | undefined }): number {
  if (positive('lease', lease) < 0.1) throw new InvalidArgument('lease must be at least 0.1 seconds');
  return lease;
}

export function timedOut(what: string): Timeout {
  return new Timeout(`timed out waiting for ${what}`);
}

/** Runs the caller's block with a signal that also aborts when the ticket is lost. */
export function runBlock<T>(
  ticket: Ticket,
  signal: AbortSignal,
  block: (signal: AbortSignal) => T | PromiseLike<T>,
): Promise<T> {
  return following([ticket.lost, signal], async ({ signal: both }) => {
    try {
      return await block(both);
    } catch (error) {
      // Node's timers and streams wrap the reason in an AbortError.
      throw both.aborted && error instanceof Error && error.name === 'AbortError' ? both.reason : error;
    }
  });
}

/** A ticket that was lost before its task began is taken again, unless the server gave a reason to stop. */
export function throwIfRefused({ lost }: Ticket): void {
  const cause = (lost.reason as LeaseLost | undefined)?.cause;
  if (cause instanceof Error) throw cause;
}

export async function guard(ticket: Ticket, tx: Connection): Promise<void> {
  if (!(await inTransaction(tx))) throw new WrongState('guard needs the transaction that writes, and got none');
  if (!ticket.isLive()) ticket.lost.throwIfAborted();
  if (!ticket.active) throw new LeaseLost('the lease was given back when its block ended');
  try {
    await row(tx, sql`SELECT morphreg.guard(${ticket.reveal()})`);
  } catch (error) {
    if (error instanceof LeaseLost) ticket.lose(error);
    throw error;
  }
}
