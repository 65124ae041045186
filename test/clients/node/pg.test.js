'use strict';

const assert = require('node:assert/strict');
const { randomUUID } = require('node:crypto');
const { after, test } = require('node:test');
const { Pool } = require('pg');

const pool = new Pool();
after(() => pool.end());

async function one(text, ...values) {
  const { rows } = await pool.query(text, values);
  assert.equal(rows.length, 1);
  return rows[0];
}

async function once(key, work) {
  const client = await pool.connect();
  try {
    await client.query('BEGIN');
    const { rows: [begun] } = await client.query(
      'SELECT * FROM morphreg.idem_begin($1, retry => true)', [key]);
    if (begun.outcome === 'new') {
      begun.reply = await work(client);
      await client.query('SELECT morphreg.idem_complete($1, $2)',
        [begun.ticket, JSON.stringify(begun.reply)]);
    }
    await client.query('COMMIT');
    return [begun.outcome, begun.reply];
  } catch (error) {
    await client.query('ROLLBACK');
    throw error;
  } finally {
    client.release();
  }
}

test('idempotency: failed work runs again, and finished work replays', async () => {
  const key = randomUUID();
  await assert.rejects(once(key, (client) => client.query('SELECT 1 / 0')), { code: '22012' });
  assert.deepEqual(await once(key, () => ['order', 42]), ['new', ['order', 42]]);
  assert.deepEqual(await once(key, assert.fail), ['replay', ['order', 42]]);
});

test('chain: records link and verify', async () => {
  const agent = randomUUID();
  const append = 'SELECT * FROM morphreg.chain_append($1, $2, $3, $4)';
  const first = await one(append, 'event', agent, 'één', null);
  const second = await one(append, 'event', agent, 'twee', undefined);
  assert.equal(second.prev_hash, first.hash);
  assert.ok(second.created_at instanceof Date);
  const verified = await one('SELECT * FROM morphreg.chain_verify($1, $2, NULL, $3, $4)',
    'event', agent, second.seq, second.hash);
  assert.deepEqual([verified.valid, verified.total_records], [true, '2']);
});

test('directory: two holders share one instance', async () => {
  const key = randomUUID();
  const acquire = 'SELECT * FROM morphreg.instance_acquire($1, $2, $3, lease => $4)';
  const first = await one(acquire, 'doc', key, { host: 'a' }, '1 minute');
  assert.deepEqual(await one('SELECT morphreg.instance_settle($1, $2)', first.ticket, true),
    { instance_settle: true });
  const second = await one(acquire, 'doc', key, { host: 'b' }, '1 minute');
  assert.deepEqual([second.id, second.created, second.state], [first.id, false, { host: 'a' }]);
  const release = 'SELECT morphreg.instance_release($1) AS fate';
  assert.deepEqual(await one(release, first.ticket), { fate: 'retained' });
  assert.deepEqual(await one(release, second.ticket), { fate: 'destroyed' });
});

test('ring: an untyped parameter is taken as the id', async () => {
  const actor = randomUUID();
  await one('SELECT morphreg.ring_admit($1, $2, $3, $4)', 'crm', actor, 7, 'Acme Corp');
  assert.deepEqual(await one('SELECT * FROM morphreg.ring_resolve($1, $2, $3)', 'crm', actor, 'acme'),
    { id: '7', name: 'Acme Corp', confidence: 0.7, status: 'resolved' });
});

test('pool: a ticket is renewed, closed and then refused', async () => {
  const identity = randomUUID();
  await one('SELECT morphreg.pool_define($1, $2)', identity, 1);
  const open = 'SELECT * FROM morphreg.pool_open($1, lease => $2)';
  const { ticket } = await one(open, identity, '1 minute');
  assert.equal((await one(open, identity, '1 minute')).hold.identity, identity);
  assert.deepEqual(await one('SELECT morphreg.renew($1, $2)', ticket, '2 minutes'), { renew: true });
  assert.deepEqual(await one('SELECT morphreg.pool_close($1)', ticket), { pool_close: true });
  await assert.rejects(one('SELECT morphreg.guard($1)', ticket), { code: 'MR001' });
});

test('pool: an array binds as text[]', async () => {
  const identity = randomUUID();
  await one('SELECT morphreg.pool_define($1, $2)', identity, 2);
  for (const node of ['kept', 'dropped']) {
    await one('SELECT * FROM morphreg.pool_admit($1, $2, $1)', identity, node);
  }
  assert.deepEqual(await one('SELECT morphreg.pool_begin_pass($1, $2) AS n', identity, ['kept']),
    { n: '1' });
});

test('trap: bigint is a string, and an advisory key does not fit a Number', async () => {
  const { id } = await one('SELECT id FROM morphreg.instance_create($1, xact => true)', 'doc');
  assert.equal(typeof id, 'string');
  assert.ok(Number.isSafeInteger(Number(id)));
  const { key } = await one('SELECT morphreg.advisory_key($1, $2) AS key', 'event', 'agent-a');
  assert.equal(BigInt(key), -516657226202830256n);
  assert.notEqual(BigInt(Number(key)), BigInt(key));
});

test('trap: an array or a string is not sent as JSON', async () => {
  const create = 'SELECT state FROM morphreg.instance_create($1, $2, xact => true)';
  for (const state of [['a', 'b'], 'text']) {
    await assert.rejects(one(create, 'doc', state), { code: '22P02' });
    assert.deepEqual(await one(create, 'doc', JSON.stringify(state)), { state });
  }
  assert.deepEqual(await one(create, 'doc', []), { state: {} });
});

test('trap: a number given as an interval means seconds', async () => {
  const identity = randomUUID();
  await one('SELECT morphreg.pool_define($1, $2)', identity, 1);
  await one('SELECT * FROM morphreg.pool_open($1, lease => $2)', identity, 30000);
  const { hours } = await one(`SELECT extract(hour FROM expires_at - since) AS hours
    FROM morphreg.pool_sessions WHERE identity = $1`, identity);
  assert.equal(hours, '8');
});
