import { row, rows, sql, type Connection, type Id } from './driver.js';

export interface Match {
  id: string;
  name: string | null;
  confidence: number;
  status: 'resolved' | 'ambiguous';
}

/** What PostgreSQL cannot store must not fail the work that an admission records. */
function storable<T>(text: T): T | string {
  return typeof text === 'string' ? text.toWellFormed().replaceAll('\0', '\uFFFD') : text;
}

/** Puts an id at the front of an actor's ring, at commit. False if it was skipped as unfit. */
export async function admit(
  conn: Connection,
  namespace: string,
  actor: Id,
  id: Id,
  name?: string | null,
): Promise<boolean> {
  if ([namespace, actor, id].some((text) => !Object.is(storable(text), text))) return false;
  const statement = sql`SELECT morphreg.ring_admit(${namespace}, ${actor}, ${id}, ${storable(name)}) AS admitted`;
  return (await row<{ admitted: boolean }>(conn, statement)).admitted;
}

/** The entries of an actor's ring that a reference may mean, most recent first. */
export async function resolve(conn: Connection, namespace: string, actor: Id, reference: Id): Promise<Match[]> {
  return rows(conn, sql`SELECT * FROM morphreg.ring_resolve(${namespace}, ${actor}, ${storable(reference)})`);
}
