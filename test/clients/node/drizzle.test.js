'use strict';

const assert = require('node:assert/strict');
const { randomUUID } = require('node:crypto');
const { after, test } = require('node:test');
const { sql } = require('drizzle-orm');
const { drizzle } = require('drizzle-orm/node-postgres');
const { Pool } = require('pg');

const db = drizzle(new Pool());
after(() => db.$client.end());

async function one(query) {
  return (await db.execute(query)).rows[0];
}

function failsWith(sqlstate) {
  return (error) => error.code === undefined && error.cause.code === sqlstate;
}

async function definePool(slots) {
  const identity = randomUUID();
  await db.execute(sql`SELECT morphreg.pool_define(${identity}, ${slots})`);
  return identity;
}

function withSlot(identity, work) {
  return db.transaction(async (tx) => {
    const { rows: [session] } = await tx.execute(
      sql`SELECT * FROM morphreg.pool_open(${identity}, xact => true)`);
    return session.outcome === 'exhausted' ? null : work(tx, Number(session.slot));
  });
}

test('pool: a slot is held for the length of a transaction', async () => {
  const identity = await definePool(1);
  assert.equal(await withSlot(identity, () => withSlot(identity, assert.fail)), null);
  assert.equal(await withSlot(identity, (tx, slot) => slot), 1);
});

test('idempotency: the answer is published by the commit', async () => {
  const begin = sql`SELECT * FROM morphreg.idem_begin(${randomUUID()}, ttl => ${'1 day'})`;
  await db.transaction(async (tx) => {
    const { rows: [{ ticket }] } = await tx.execute(begin);
    await tx.execute(sql`SELECT morphreg.idem_complete(${ticket}, ${{ order: 42 }})`);
    assert.equal((await one(begin)).outcome, 'busy');
  });
  assert.deepEqual((await one(begin)).reply, { order: 42 });
});

test('chain: concurrent appends get one number each', async () => {
  const agent = randomUUID();
  const records = await Promise.all(['a', 'b', 'c'].map((content) =>
    one(sql`SELECT seq FROM morphreg.chain_append(${'memory'}, ${agent}, ${content})`)));
  assert.deepEqual(records.map(({ seq }) => seq).sort(), ['1', '2', '3']);
});

test('directory: an update needs the current version', async () => {
  const { ticket, version } = await one(
    sql`SELECT * FROM morphreg.instance_create(${'doc'}, lease => ${'1 minute'})`);
  const update = sql`SELECT morphreg.instance_update(${ticket}, ${{ page: 2 }}, ${version}) AS version`;
  assert.deepEqual([await one(update), await one(update)], [{ version: '2' }, { version: null }]);
  assert.deepEqual(await one(sql`SELECT morphreg.instance_release(${ticket}) AS fate`),
    { fate: 'destroyed' });
});

test('ring: a touch is read back', async () => {
  const [actor, id] = [randomUUID(), randomUUID()];
  await db.execute(sql`SELECT morphreg.ring_admit(${'crm'}, ${actor}, ${id}, ${'Acme'})`);
  assert.deepEqual(await one(sql`SELECT id, name FROM morphreg.ring_snapshot(${'crm'}, ${actor})`),
    { id, name: 'Acme' });
});

test('trap: the SQLSTATE is on the cause, and the message shows the ticket', async () => {
  const { ticket } = await one(sql`SELECT * FROM morphreg.instance_create(${'doc'}, xact => true)`);
  const guard = sql`SELECT morphreg.guard(${ticket})`;
  await assert.rejects(one(guard), failsWith('MR001'));
  await assert.rejects(one(guard), (error) =>
    error.message.includes(ticket) && !error.cause.message.includes(ticket));
});

test('trap: an array is spread into a row unless it is wrapped in sql.param', async () => {
  const run = await definePool(1);
  await db.execute(sql`SELECT * FROM morphreg.pool_admit(${run}, ${'c'}, ${run})`);
  const pass = (nodes) => one(sql`SELECT morphreg.pool_begin_pass(${run}, ${nodes}) AS dropped`);
  await assert.rejects(pass(['a', 'b']), failsWith('42883'));
  assert.deepEqual(await pass(sql.param(['a', 'b'])), { dropped: '1' });
});
