import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { test } from 'node:test';
import { InvalidArgument, Timeout } from 'morphreg';
import { admin, onEachDriver, value } from './support/drivers.js';
import { Proxy } from './support/proxy.js';
import { later, until } from './support/waiting.js';

const YEAR = 365 * 86_400;

/** Of a bucket of 100 that refills in a year, debt included. */
async function spent(key: string): Promise<number> {
  const seconds = await value(admin, 'SELECT reset_after FROM morphreg.rates WHERE key = $1', key);
  return Math.round((Number(seconds ?? 0) / YEAR) * 100);
}

onEachDriver('waitForRate', ({ clientFor }) => {
  test('tasks go in turn, and no sooner than the limit allows', async (t) => {
    const [key, client, start] = [randomUUID(), clientFor(t), performance.now()];
    const order: number[] = [];
    const task = async (n: number) => {
      await client.waitForRate(key, 20, 1, { burst: 1 });
      assert.ok(performance.now() - start >= n * 49);
      order.push(n);
    };
    await Promise.all([0, 1, 2, 3, 4].map(task));
    assert.deepEqual(order, [0, 1, 2, 3, 4]);
  });

  test('settle takes or returns the difference, however often it is called', async (t) => {
    const key = randomUUID();
    const permit = await clientFor(t).waitForRate(key, 100, YEAR, { cost: 50 });
    for (const used of [20, 20, 130, 0]) {
      await permit.settle(used);
      assert.equal(await spent(key), used);
    }
    for (const used of [-1, 0.5, NaN]) await assert.rejects(permit.settle(used), InvalidArgument);
  });

  test('a wait that is too long, or is aborted, spends nothing', async (t) => {
    const [key, client, controller] = [randomUUID(), clientFor(t), new AbortController()];
    await assert.rejects(client.waitForRate(key, 100, YEAR, { cost: 101 }), InvalidArgument);
    await client.waitForRate(key, 100, YEAR, { cost: 100, timeout: 0 });
    for (const timeout of [0, 3600]) await assert.rejects(client.waitForRate(key, 100, YEAR, { timeout }), Timeout);
    const sleepers = [1, 2, 3].map(() =>
      later(client.waitForRate(key, 100, YEAR, { cost: 10, signal: controller.signal })),
    );
    await until(async () => (await spent(key)) === 110);
    await client.waitForRate(randomUUID(), 1, 1);
    await assert.rejects(client.waitForRate(key, 100, YEAR, { timeout: 0.05 }), Timeout);
    assert.equal(await spent(key), 110);
    controller.abort();
    for (const sleeper of sleepers) await assert.rejects(sleeper, { name: 'AbortError' });
    await client.close();
    assert.equal(await spent(key), 100);
  });

  test('units are not returned twice when the reply is lost', async (t) => {
    const [key, proxy] = [randomUUID(), await Proxy.start(t)];
    const permit = await clientFor(t, {}, proxy.address).waitForRate(key, 100, YEAR, { cost: 50 });
    proxy.cut = { after: 'rate_adjust', reply: 'SELECT 1' };
    await permit.settle(30);
    assert.deepEqual([proxy.cut, await spent(key)], [undefined, 30]);
  });
});
