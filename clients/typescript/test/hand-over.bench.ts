/** Usage: hand-over.bench.js TASKS HAND_OVERS. Prints the milliseconds from one block's end to the next one's start. */

import { setTimeout as sleep } from 'node:timers/promises';
import { Client, Closed } from 'morphreg';
import { definePool, DRIVERS, queued, type Driver } from './support/drivers.js';
import { gate, until } from './support/waiting.js';

const [tasks = 0, handOvers = 0] = process.argv.slice(2).map(Number);

async function measure(driver: Driver, durable: boolean): Promise<number[]> {
  const pool = driver.pool();
  const [identity, client] = [await definePool(1, pool), new Client(driver.connect(), { durable })];
  const enough = gate();
  const times: number[] = [];
  let freedAt: number | undefined;

  const work = async () => {
    if (freedAt === undefined) await until(async () => (await queued(identity, pool)) === tasks);
    else if (times.push(performance.now() - freedAt) === handOvers) enough.open();
    // Time for the last holder to join the queue again, and for the watcher to fall asleep.
    await sleep(10);
    freedAt = performance.now();
  };
  const task = async () => {
    try {
      for (;;) await client.hold(identity, work);
    } catch (error) {
      if (!(error instanceof Closed)) throw error;
    }
  };
  await Promise.all([...Array.from({ length: tasks + 1 }, task), enough.opened.then(() => client.close())]);
  await pool.end();
  return times;
}

const report: Record<string, number[]> = {};
for (const driver of DRIVERS) {
  report[driver.name] = await measure(driver, false);
  report[`${driver.name}, durable leases`] = await measure(driver, true);
}
console.log(JSON.stringify(report));
