'use strict';

const assert = require('node:assert/strict');
const { randomUUID } = require('node:crypto');
const { after, test } = require('node:test');
const postgres = require('postgres').default;

const sql = postgres({ prepare: false });
after(() => sql.end());

function once(key, work) {
  return sql.begin(async (tx) => {
    const [begun] = await tx`SELECT * FROM morphreg.idem_begin(${key}, retry => true)`;
    if (begun.outcome !== 'new') return { outcome: begun.outcome, reply: begun.reply };
    const reply = await work(tx);
    await tx`SELECT morphreg.idem_complete(${begun.ticket}, ${tx.json(reply)})`;
    return { outcome: 'new', reply };
  });
}

test('idempotency: failed work runs again, and finished work replays', async () => {
  const key = randomUUID();
  await assert.rejects(once(key, (tx) => tx`SELECT 1 / 0`), { code: '22012' });
  assert.deepEqual(await once(key, () => ['order', 42]), { outcome: 'new', reply: ['order', 42] });
  assert.deepEqual(await once(key, assert.fail), { outcome: 'replay', reply: ['order', 42] });
});

test('trap: JSON text is stored as a string, and null as no JSON at all', async () => {
  const typeOf = async (state) =>
    (await sql`SELECT jsonb_typeof(state) FROM morphreg.instance_create('doc', ${state}, xact => true)`)[0].jsonb_typeof;
  assert.equal(await typeOf(JSON.stringify({ a: 1 })), 'string');
  assert.equal(await typeOf(sql.json({ a: 1 })), 'object');
  assert.equal(await typeOf(sql.json(null)), null);
  assert.equal(await typeOf(sql`${JSON.stringify({ a: 1 })}::text::jsonb`), 'object');
  assert.equal(await typeOf(sql`${JSON.stringify(null)}::text::jsonb`), 'null');
});

test('trap: a transform rewrites the keys of a stored reply', async (t) => {
  const camel = postgres({ prepare: false, transform: postgres.camel });
  t.after(() => camel.end());
  const key = randomUUID();
  await once(key, () => ({ order_id: 1 }));
  const [{ reply, exact }] = await camel`SELECT reply, reply::text AS exact FROM morphreg.idem_lookup(${key})`;
  assert.deepEqual([reply, JSON.parse(exact)], [{ orderId: 1 }, { order_id: 1 }]);
});

test('trap: undefined is refused for an optional argument', async () => {
  const admit = (name) => sql`SELECT morphreg.ring_admit('crm', ${randomUUID()}, ${17}, ${name}) AS admitted`;
  await assert.rejects(admit(undefined), { code: 'UNDEFINED_VALUE' });
  assert.equal((await admit(null))[0].admitted, true);
});

test('trap: a query that nobody awaits is never sent', async () => {
  const [{ ticket, id }] = await sql`SELECT * FROM morphreg.instance_create('doc', lease => '1 minute')`;
  const release = sql`SELECT morphreg.instance_release(${ticket}) AS fate`;
  assert.equal((await sql`SELECT id FROM morphreg.instance_find(${id})`).length, 1);
  assert.equal((await release)[0].fate, 'destroyed');
});

test('trap: an error carries the parameters', async () => {
  await assert.rejects(sql`SELECT morphreg.guard(${'a ticket'})`, { code: 'MR001', parameters: ['a ticket'] });
});

test('trap: bigint is a string, and a number given as an interval means seconds', async () => {
  const [{ id }] = await sql`SELECT id FROM morphreg.instance_create('doc', lease => ${30000})`;
  assert.equal(typeof id, 'string');
  const [{ hours }] = await sql`SELECT extract(hour FROM ${30000}::interval) AS hours`;
  assert.equal(hours, '8');
});
