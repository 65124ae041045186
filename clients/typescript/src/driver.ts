/**
 * All that differs between node-postgres and postgres.js. Neither is imported: they are known by their shapes.
 *
 * Parameters go out as text and rows come back as JSON text, so a driver's own conversions, and the parsers and
 * transforms that an application has given it, play no part.
 */

import { fromDriver, InvalidArgument, needsReconnect, Unavailable, WrongState } from './errors.js';
import { decode } from './json.js';
import { deferred, sleep } from './time.js';

/** A node-postgres Pool, Client or PoolClient. */
export interface NodePostgres {
  query(config: { text: string; values: unknown[]; rowMode: 'array' }): Promise<{ rows: unknown[][] }>;
}

/** A postgres.js `sql`: a pool, a transaction or a reserved connection. */
export interface PostgresJs {
  unsafe(text: string, values: never[]): { values(): PromiseLike<unknown> };
}

export type Connection = NodePostgres | PostgresJs;

/** Stored as text, so 17 and "17" are the same. */
export type Id = string | number | bigint;

/** What the driver hands to a transaction that is begun on a `C`. */
export type Transaction<C> = C extends {
  totalCount: number;
  connect(): Promise<infer Client>;
  connect(done: never): void;
}
  ? Client
  : C extends { savepoint: unknown }
    ? C
    : C extends { release: unknown }
      ? C
      : C extends { begin(options: string, body: (sql: infer Sql) => never): unknown }
        ? Sql
        : C;

type Scope = <T>(body: (tx: Connection) => Promise<T>) => Promise<T>;

interface PooledClient extends NodePostgres {
  on(event: 'error', listener: () => void): void;
  off(event: 'error', listener: () => void): void;
  release(destroy: boolean): void;
}

interface Shapes {
  totalCount?: number;
  connect(): Promise<PooledClient>;
  begin?: Scope;
  savepoint?: Scope;
}

export interface Statement {
  text: string;
  values: (string | null)[];
}

type Value = string | number | bigint | boolean | null | undefined;

function toText(value: Value): string | null {
  if (value === null || value === undefined) return null;
  // Both would let different names pass for one: "[object Object]", and U+FFFD for any lone surrogate.
  if (!['string', 'number', 'bigint', 'boolean'].includes(typeof value)) {
    throw new InvalidArgument(`expected a string or a number, and got a value of type ${typeof value}`);
  }
  const text = String(value);
  if (!text.isWellFormed() || text.includes('\0')) {
    throw new InvalidArgument('text for PostgreSQL cannot have a NUL or a lone surrogate');
  }
  return text;
}

/** Binds each value as text. Cast it in the query to get another type. */
export function sql(parts: TemplateStringsArray, ...values: Value[]): Statement {
  return { text: parts.reduce((text, part, n) => `${text}$${n}::text${part}`), values: values.map(toText) };
}

/** The server cuts intervals to 1,000 years as well. */
export function interval(seconds: number | undefined): string | undefined {
  return seconds === undefined ? undefined : `${Math.min(seconds, 3e10).toFixed(6)} seconds`;
}

/** An array literal. For printable ASCII, JSON's quoting is also PostgreSQL's. */
export function array(items: (string | undefined)[]): string {
  return `{${JSON.stringify(items).slice(1, -1)}}`;
}

export function isPostgresJs(conn: unknown): conn is PostgresJs {
  return typeof (conn as Partial<PostgresJs> | undefined)?.unsafe === 'function';
}

export function isNodePostgres(conn: unknown): conn is NodePostgres {
  return typeof (conn as Partial<NodePostgres> | undefined)?.query === 'function';
}

export function isPool(conn: Connection): boolean {
  const { totalCount, begin, savepoint } = Object(conn) as Shapes;
  return totalCount !== undefined || (begin !== undefined && savepoint === undefined);
}

/*
 * postgres.js 3 lets a transaction that has lost its connection go on sending. That ends the process, or, once the
 * connection has been opened again, reaches someone else's transaction. So we note which of ours are over.
 */
const scopes = new WeakMap<Connection, () => boolean>();

export function isCutOff(tx: Connection): boolean {
  return scopes.get(tx)?.() ?? false;
}

export function cutOff(): Unavailable {
  return new Unavailable('the transaction has ended, or has lost its connection');
}

async function send(conn: Connection, text: string, values: unknown[] = []): Promise<unknown[][]> {
  if (isCutOff(conn)) throw cutOff();
  try {
    // Neither call names a prepared statement, so both pass through a transaction pooler.
    if (isPostgresJs(conn)) return (await conn.unsafe(text, [...values] as never[]).values()) as unknown[][];
    if (isNodePostgres(conn)) return (await conn.query({ text, values, rowMode: 'array' })).rows;
  } catch (error) {
    throw fromDriver(error);
  }
  throw new InvalidArgument('expected a pool, a connection or a transaction of node-postgres or postgres.js');
}

export async function rows<Row>(conn: Connection, { text, values }: Statement): Promise<Row[]> {
  const result = await send(conn, `SELECT to_json(r)::text FROM (${text}) AS r`, values);
  return Array.from(result, ([json]) => decode(String(json)) as Row);
}

/** For a call that always returns one row. */
export async function row<Row>(conn: Connection, statement: Statement): Promise<Row> {
  return (await rows<Row>(conn, statement))[0] as Row;
}

export async function inTransaction(conn: Connection): Promise<boolean> {
  if (isPool(conn)) return false;
  // The two times are equal only in the first statement of a transaction.
  return row<{ open: boolean }>(conn, sql`SELECT now() <> statement_timestamp() AS open`).then(({ open }) => open);
}

async function bracket<T>(conn: Connection, [open, keep, undo]: Bracket, body: () => Promise<T>): Promise<T> {
  await send(conn, open);
  let result: T;
  try {
    result = await body();
  } catch (error) {
    // The first error says more than that the connection has gone as well.
    await send(conn, undo).catch(() => undefined);
    throw error;
  }
  await send(conn, keep);
  return result;
}

type Bracket = readonly [open: string, keep: string, undo: string];
const TRANSACTION: Bracket = ['BEGIN', 'COMMIT', 'ROLLBACK'];
const SAVEPOINT: Bracket = ['SAVEPOINT morphreg', 'RELEASE morphreg', 'ROLLBACK TO morphreg; RELEASE morphreg'];

/** Runs `body` in postgres.js's `begin` or `savepoint`, and keeps the body's own error as it is. */
async function scoped<T>(scope: Scope, body: (tx: Connection) => Promise<T>, outer?: Connection): Promise<T> {
  let running: Promise<T> | undefined;
  let over = false;
  const isOver = () => over || (outer !== undefined && isCutOff(outer));
  const ending = deferred<never>();

  const run = async (tx: Connection) => {
    scopes.set(tx, isOver);
    // After a failure, a socket that is broken has yet to report that it is closed.
    await (running = body(tx)).catch(() => sleep(0.001));
    // To return would have postgres.js send COMMIT or ROLLBACK.
    if (isOver()) {
      ending.reject(cutOff());
      await deferred().promise;
    }
    // In a box, because postgres.js takes an array for a list of queries.
    return { result: await running };
  };
  try {
    return (await Promise.race([scope(run), ending.promise])).result;
  } catch (error) {
    over = true;
    const failure = fromDriver(error);
    // It gives up when the connection is lost, though the body may still be running.
    await running;
    throw failure;
  }
}

/** A new transaction, on a pool or on a connection that is not in one. */
export async function transaction<T>(conn: Connection, body: (tx: Connection) => Promise<T>): Promise<T> {
  const shapes = conn as unknown as Shapes;
  if (shapes.begin) return scoped(shapes.begin, body);
  if (!isPool(conn)) return bracket(conn, TRANSACTION, () => body(conn));

  const client = await shapes.connect().catch((error: unknown) => Promise.reject(fromDriver(error)));
  // With no listener, losing the connection between two queries would end the process.
  let unfit = false;
  const spoil = () => (unfit = true);
  client.on('error', spoil);
  try {
    return await bracket(client, TRANSACTION, () => body(client));
  } catch (error) {
    if (needsReconnect(error)) spoil();
    throw error;
  } finally {
    client.off('error', spoil);
    client.release(unfit);
  }
}

const opening = new WeakSet<Connection>();

/** All or nothing: a savepoint in the caller's transaction if there is one, and otherwise a new transaction. */
export async function atomically<T>(conn: Connection, body: (tx: Connection) => Promise<T>): Promise<T> {
  if (isPool(conn)) return transaction(conn, body);

  // As from Promise.all. Their savepoints would overlap, and one's rollback would undo the other's work.
  if (opening.has(conn)) throw new WrongState('a connection can run only one key at a time: await each call');
  const open = inTransaction(conn);
  opening.add(Object(conn) as Connection);
  if (!(await open.finally(() => opening.delete(conn)))) return transaction(conn, body);

  const { savepoint } = conn as unknown as Shapes;
  return savepoint ? scoped(savepoint, body, conn) : bracket(conn, SAVEPOINT, () => body(conn));
}
