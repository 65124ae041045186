/** Restarts, failovers and refusals, on servers of the tests' own. All drivers go through each together. */

import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { suite, test, type TestContext } from 'node:test';
import { Client, LeaseLost, WrongShard, type Attempt, type Instance, type Lease } from 'morphreg';
import { count, definePool, DRIVERS, query, queued, value, type Address, type Driver } from './support/drivers.js';
import { Server } from './support/server.js';
import { enter, later, never, until } from './support/waiting.js';

function clientOf(t: TestContext, driver: Driver, durable: boolean, addresses: Address[]): Client {
  const client = new Client(driver.connect(...addresses), { durable });
  t.after(() => client.close());
  return client;
}

/** Starts tasks of every kind, and returns what checks them once the server is back. */
async function startTasks(t: TestContext, driver: Driver, first: Server, addresses: Address[]) {
  const [durable, fleeting] = [clientOf(t, driver, true, addresses), clientOf(t, driver, false, addresses)];
  const [identity, key, options] = [await definePool(2, first.admin), randomUUID(), { lease: 120 }];
  const kept = await enter<Lease>((block) => durable.hold(identity, block, options));
  const lost = await enter<Lease>((block) => fleeting.hold(identity, block, options));
  const host = await enter<Instance>((block) => durable.instance('chat', key, block, options));
  assert.ok(host.handle.isHost);
  await host.handle.settle('here');
  const charge = await enter<Attempt>((block) => durable.runOutside(key, block, options));
  const waiter = later(durable.hold(identity, ({ fence }) => fence, { ...options, weight: 2 }));
  await until(() => queued(identity, first.admin));

  return async (server: Server) => {
    await assert.rejects(lost.done, LeaseLost);
    await until(() => queued(identity, server.admin));
    assert.equal(await durable.instance('chat', key, (instance) => !instance.isHost && instance.state), 'here');
    assert.deepEqual(await charge.leave('ch_1'), { reply: 'ch_1', replayed: false });
    await host.leave();
    await kept.leave();
    assert.ok((await waiter) > lost.handle.fence);
  };
}

suite('servers', { concurrency: true, timeout: 120_000 }, () => {
  for (const [what, mode] of [
    ['restart', 'fast'],
    ['crash', 'immediate'],
  ] as const) {
    test(`after a ${what}, durable tickets go on, waiters queue again, and others are told`, async (t) => {
      const server = await Server.start(t);
      const ways = [server.address, await server.pooler(t)];
      const checks = await Promise.all(
        DRIVERS.flatMap((driver) => ways.map((way) => startTasks(t, driver, server, [way]))),
      );
      await server.control('restart', `--mode=${mode}`);
      await Promise.all(checks.map((check) => check(server)));
    });
  }

  test('so it is after a failover, also for connections that find a standby', async (t) => {
    const primary = await Server.start(t);
    const standby = await Server.start(t, primary);
    const checks = await Promise.all(
      DRIVERS.map((driver) => startTasks(t, driver, primary, [standby.address, primary.address])),
    );
    const written = String(await value(primary.admin, 'SELECT pg_current_wal_lsn()'));
    await until(() => value(standby.admin, 'SELECT pg_last_wal_replay_lsn() >= $1', written));
    await primary.control('stop', '--mode=immediate');
    await standby.control('promote');
    await Promise.all(checks.map((check) => check(standby)));
  });

  test('a ticket that the server refuses spoils no other, and is not tried again', async (t) => {
    const { address, admin } = await Server.start(t);
    await admin.query(`
      CREATE TABLE moved (name text);
      CREATE FUNCTION owns(primitive text, name text) RETURNS boolean LANGUAGE sql
      RETURN NOT EXISTS (SELECT FROM public.moved WHERE moved.name = $2)`);
    await admin.query(`ALTER DATABASE postgres SET morphreg.owner_check = 'public.owns'`);
    const check = async (driver: Driver) => {
      const [stays, moves, namespace] = [await definePool(3, admin), await definePool(1, admin), randomUUID()];
      const client = clientOf(t, driver, false, [address]);
      const hold = (identity: string) => enter<Lease>((block) => client.hold(identity, block, { lease: 120 }));
      const [before, refused, after, evicted] = await Promise.all([hold(stays), hold(moves), hold(stays), hold(stays)]);
      const waiter = later(client.hold(moves, never));
      await until(() => queued(moves, admin));
      // A key is not watched, so only the heartbeat finds out about it.
      const charge = await enter<Attempt>((block) => client.runOutside('key', block, { namespace, lease: 9 }));
      await query(admin, 'INSERT INTO moved VALUES ($1), ($2)', moves, namespace);

      const misrouted = (error: unknown) => error instanceof LeaseLost && error.cause instanceof WrongShard;
      for (const { done } of [refused, charge]) await assert.rejects(done, misrouted);
      for (const call of [waiter, later(client.hold(moves, never))]) await assert.rejects(call, WrongShard);
      await query(admin, 'SELECT morphreg.pool_evict($1, $2)', stays, evicted.handle.fence);
      await assert.rejects(evicted.done, LeaseLost);
      const renewed = `morphreg.pool_sessions WHERE identity = $1 AND expires_at > since + '121 s'`;
      await until(async () => (await count(admin, renewed, stays)) === 2);
      await Promise.all([before.leave(), after.leave()]);
    };
    await Promise.all(DRIVERS.map(check));
  });
});
