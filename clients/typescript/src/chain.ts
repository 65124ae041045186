import { row, sql, type Connection, type Id } from './driver.js';

export interface ChainRecord {
  seq: number;
  hash: string;
  prevHash: string;
  createdAt: Date;
}

/** Adds a record to a hash chain, which stays locked until the transaction ends. */
export async function append(
  conn: Connection,
  chain: string,
  agentId: Id,
  content: string,
  { threadId }: { threadId?: Id | undefined } = {},
): Promise<ChainRecord> {
  const record = await row<Omit<ChainRecord, 'createdAt'> & { createdAt: string }>(
    conn,
    sql`SELECT seq, hash, prev_hash AS "prevHash", created_at AS "createdAt"
      FROM morphreg.chain_append(${chain}, ${agentId}, ${content}, ${threadId})`,
  );
  return { ...record, createdAt: new Date(record.createdAt) };
}
