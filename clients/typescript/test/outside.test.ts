import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { test } from 'node:test';
import { Abandoned, Busy, Failed, InvalidArgument, LeaseLost, Mismatch, NotDone, type Attempt } from 'morphreg';
import { admin, onEachDriver, query, value } from './support/drivers.js';
import { aborted, enter, never, until } from './support/waiting.js';

const crash = () => Promise.reject(new Error('socket hang up'));
const notDone = () => Promise.reject(new NotDone());

onEachDriver('runOutside', ({ clientFor }) => {
  test('the work runs once, and its answer is kept for 30 days', async (t) => {
    const [key, client] = [randomUUID(), clientFor(t)];
    const first = await enter<Attempt>((block) => client.runOutside(key, block));
    await assert.rejects(client.runOutside(key, never, { recover: never }), Busy);
    await assert.rejects(client.runOutside(key, never, { wait: 0.05 }), Busy);
    await assert.rejects(client.runOutside(key, never, { fingerprint: 'other' }), Mismatch);
    const patient = client.runOutside(key, never, { wait: 60 });
    assert.deepEqual(await first.leave(['ch_1']), { reply: ['ch_1'], replayed: false });
    assert.deepEqual(await patient, { reply: ['ch_1'], replayed: true });
    assert.equal(first.handle.signal.aborted, false);
    const days = 'SELECT round(extract(epoch FROM expires_at - now()) / 86400)::int FROM morphreg.idem_lookup($1)';
    assert.equal(await value(admin, days, key), 30);
  });

  test('after an error, only recover can say what happened', async (t) => {
    const [key, client] = [randomUUID(), clientFor(t)];
    const options = { lease: 3600, wait: 60, kind: 'charge' };
    await assert.rejects(client.runOutside(key, crash, options), /hang up/);
    await assert.rejects(client.runOutside(key, never, options), Abandoned);
    assert.equal(await value(admin, 'SELECT kind FROM morphreg.idem_unresolved WHERE key = $1', key), 'charge');
    await assert.rejects(client.runOutside(key, never, { ...options, recover: crash }), /hang up/);
    for (const recover of [() => undefined, () => null]) {
      await assert.rejects(client.runOutside<unknown>(key, never, { ...options, recover }), InvalidArgument);
    }
    await assert.rejects(client.runOutside(key, crash, { ...options, recover: notDone }), /hang up/);
    const found = await client.runOutside<number>(key, never, { ...options, recover: ({ attempt }) => attempt });
    assert.deepEqual(found, { reply: 6, replayed: true });
    assert.deepEqual(await client.runOutside(key, never), found);
  });

  test('NotDone frees the key, and Failed is its answer for good', async (t) => {
    const [key, client] = [randomUUID(), clientFor(t)];
    await assert.rejects(client.runOutside(key, notDone), NotDone);
    await assert.rejects(
      client.runOutside(key, () => Promise.reject(new Failed('declined')), { wait: 60 }),
      Failed,
    );
    await assert.rejects(client.runOutside(key, never, { recover: never }), {
      constructor: Failed,
      message: 'declined',
    });
  });

  test('an inner call’s NotDone does not free the outer key', async (t) => {
    const [key, client] = [randomUUID(), clientFor(t)];
    await assert.rejects(
      client.runOutside(key, () => client.runOutside(`${key}/step 2`, notDone)),
      NotDone,
    );
    await assert.rejects(client.runOutside(key, never, { wait: 60 }), Abandoned);
  });

  test('an abort before the work neither abandons a new key nor clears an abandoned one', async (t) => {
    const [fresh, doubtful, client] = [randomUUID(), randomUUID(), clientFor(t)];
    await assert.rejects(client.runOutside(doubtful, crash));
    await assert.rejects(client.runOutside(doubtful, never, { wait: 60 }), Abandoned);
    for (const key of [fresh, doubtful]) {
      const [controller, other] = [new AbortController(), clientFor(t)];
      const call = other.runOutside(key, never, { recover: never, signal: controller.signal });
      controller.abort();
      await assert.rejects(call, { name: 'AbortError' });
      await other.close();
      assert.equal(
        await value(admin, 'SELECT attempt::int FROM morphreg.idem_lookup($1)', key),
        key === fresh ? undefined : 2,
      );
    }
    assert.equal((await client.runOutside(fresh, () => 1)).replayed, false);
    await assert.rejects(client.runOutside(doubtful, never, { wait: 60 }), Abandoned);
  });

  test('work whose key is gone is told, and its answer is refused', async (t) => {
    const [key, client] = [randomUUID(), clientFor(t)];
    const work = async ({ signal }: Attempt) => {
      await query(admin, 'SELECT morphreg.idem_forget($1)', key);
      await until(() => client.runOutside(key, () => 'successor'));
      assert.ok((await aborted(signal)) instanceof LeaseLost);
    };
    await assert.rejects(client.runOutside(key, work, { lease: 2 }), LeaseLost);
    assert.equal((await client.runOutside(key, never)).reply, 'successor');
  });
});
