/** One of the client's own connections. It runs one job at a time, and is replaced when it fails or hangs. */

import { isNodePostgres, isPool, isPostgresJs, rows, transaction } from './driver.js';
import type { Connection, NodePostgres, PostgresJs, Statement } from './driver.js';
import { Closed, fromDriver, InvalidArgument, needsReconnect, Unavailable } from './errors.js';
import { at, atMost, deferred, now, sleep, unless, type Deferred } from './time.js';

/** Seconds between a connection's failure and the next try, however many tasks are waiting. */
const RECONNECT_PAUSE = 0.05;

/** One key that another transaction has must not hold up a connection that every task shares. */
const LOCK_TIMEOUT_MS = 100;

interface PgClient extends NodePostgres {
  connect(): Promise<unknown>;
  end(): Promise<void>;
  on(event: 'error', listener: () => void): unknown;
  connection?: { stream: { destroy(): unknown } };
}

interface Sql extends PostgresJs {
  options?: object;
  end(options: { timeout: number }): Promise<void>;
}

/** Makes a new `pg.Client`, not yet connected, or a new postgres.js `sql`. `failures` counts this connection's so far. */
export type Connect = (failures: number) => PgClient | Sql;

export type Query = <Row>(statement: Statement) => Promise<Row[]>;

interface Settings {
  /** No caller is there to hear that, say, a password was refused. So that counts as an outage. */
  background: boolean;
  durable: boolean | undefined;
  responseTimeout: number;
}

/** Local to the transaction, for a pooler's sake. */
function settingsQuery({ durable, responseTimeout }: Settings): string {
  const settings = {
    lock_timeout: LOCK_TIMEOUT_MS,
    // Ends a transaction that this process was cut off from, and that would keep its key.
    idle_in_transaction_session_timeout: Math.ceil(Math.min(responseTimeout, 3600) * 1000),
    ...(durable === undefined ? {} : { 'morphreg.durable_leases': durable ? 'on' : 'off' }),
  };
  const calls = Object.entries(settings).map(([name, value]) => `set_config('${name}', '${value}', true)`);
  return `SELECT ${calls.join(' || ')}`;
}

export class Session {
  readonly #conn: PgClient | Sql;
  readonly #settings: string;
  readonly #dropped = new AbortController();
  readonly ready: Promise<unknown>;

  constructor(conn: PgClient | Sql, settings: Settings) {
    if (!isPostgresJs(conn) && (!isNodePostgres(conn) || isPool(conn))) {
      throw new InvalidArgument('connect must return a new pg.Client, or a new sql of postgres.js');
    }
    this.#conn = conn;
    this.#settings = settingsQuery(settings);
    if (isPostgresJs(conn)) {
      // We have no use for the types, and version 3 ends the process if its query for them fails.
      Reflect.set(conn.options ?? {}, 'fetch_types', false);
      // It connects at its first query.
      this.ready = rows(conn, { text: 'SELECT', values: [] });
    } else {
      conn.on('error', () => this.drop());
      this.ready = conn.connect().catch((error: unknown) => Promise.reject(fromDriver(error)));
    }
  }

  get dropped(): boolean {
    return this.#dropped.signal.aborted;
  }

  readonly query: Query = (statement) => this.#query(this.#conn, statement);

  transaction<T>(body: (query: Query) => Promise<T>): Promise<T> {
    return transaction(this.#conn, (tx) => body((statement) => this.#query(tx, statement)));
  }

  /** A job that has been given up gets no more rows, so it cannot go on to commit. */
  async #query<Row>(conn: Connection, { text, values }: Statement): Promise<Row[]> {
    this.#dropped.signal.throwIfAborted();
    // The planner runs a condition that has no columns once, before the call.
    const limited = `SELECT * FROM (${text}) AS call WHERE (${this.#settings}) IS NOT NULL`;
    const result = await rows<Row>(conn, { text: limited, values });
    this.#dropped.signal.throwIfAborted();
    return result;
  }

  drop(): void {
    if (this.dropped) return;
    this.#dropped.abort(new Unavailable('the connection to PostgreSQL was lost'));
    this.#end().catch(() => undefined);
    // Its end() waits for the server's goodbye, which may never come.
    if (!isPostgresJs(this.#conn)) this.#conn.connection?.stream.destroy();
  }

  async close(): Promise<void> {
    if (!this.dropped) await atMost(1, this.#end());
    this.drop();
  }

  #end(): Promise<void> {
    return isPostgresJs(this.#conn) ? this.#conn.end({ timeout: 0 }) : this.#conn.end();
  }
}

export interface JobOptions {
  /** Seconds from the job's turn until its connection counts as hung. */
  timeout?: number | undefined;
  /** Goes ahead of jobs that are not. */
  urgent?: boolean | undefined;
  /** Skips the job if it aborts before the job's turn. */
  signal?: AbortSignal | undefined;
}

interface Job extends JobOptions {
  body: (session: Session) => Promise<unknown>;
  result: Deferred<unknown>;
}

export class Link {
  readonly #connect: Connect;
  readonly #settings: Settings;
  readonly #urgent: Job[] = [];
  readonly #ordinary: Job[] = [];
  #session: Session | undefined;
  #running: AbortController | undefined;
  #draining = false;
  #failures = 0;
  #closed = false;

  constructor(connect: Connect, settings: Settings) {
    this.#connect = connect;
    this.#settings = settings;
  }

  /** One try. */
  run<T>(body: (session: Session) => Promise<T>, options: JobOptions = {}): Promise<T> {
    const result = deferred<unknown>();
    (options.urgent ? this.#urgent : this.#ordinary).push({ ...options, body, result });
    if (!this.#draining) void this.#drain();
    return result.promise as Promise<T>;
  }

  async close(): Promise<void> {
    this.#closed = true;
    if (this.#running) {
      this.#running.abort(new Closed('the client is closed'));
      this.#session?.drop();
    }
    await this.#session?.close();
  }

  async #drain(): Promise<void> {
    this.#draining = true;
    for (let job; (job = this.#urgent.shift() ?? this.#ordinary.shift());) {
      if (job.signal?.aborted) {
        job.result.reject(job.signal.reason);
        continue;
      }
      try {
        job.result.resolve(await this.#attempt(job));
      } catch (error) {
        job.result.reject(error);
        if (!needsReconnect(error)) continue;
        this.#failures++;
        this.#session?.drop();
        // Or each would take its turn to find out that the server is down.
        for (const other of [...this.#urgent.splice(0), ...this.#ordinary.splice(0)]) other.result.reject(error);
        await sleep(RECONNECT_PAUSE);
      }
    }
    this.#draining = false;
  }

  async #attempt({ body, timeout = this.#settings.responseTimeout }: Job): Promise<unknown> {
    if (this.#closed) throw new Closed('the client is closed');
    const running = (this.#running = new AbortController());
    // After a stall of this process, the answer may be waiting in the socket. setImmediate lets it be read first.
    const stop = at(now() + timeout, () =>
      setImmediate(() => running.abort(new Unavailable(`PostgreSQL did not answer within ${timeout} seconds`))),
    );
    try {
      const session = await this.#open(running.signal);
      return await unless(running.signal, body(session));
    } finally {
      stop();
      this.#running = undefined;
    }
  }

  async #open(signal: AbortSignal): Promise<Session> {
    try {
      if (!this.#session || this.#session.dropped) {
        this.#session = new Session(this.#connect(this.#failures), this.#settings);
      }
      await unless(signal, this.#session.ready);
      return this.#session;
    } catch (error) {
      this.#session?.drop();
      if (!this.#settings.background || error instanceof Closed || needsReconnect(error)) throw error;
      throw new Unavailable('could not connect to PostgreSQL', { cause: error });
    }
  }
}
