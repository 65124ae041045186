import { array, interval, sql } from './driver.js';
import { LeaseLost, needsReconnect } from './errors.js';
import type { Link } from './link.js';
import { isolate, type Status, type Ticket } from './ticket.js';
import { backoff, now, sleep } from './time.js';

/** The most that one call of watch takes. */
const MOST_TICKETS = 10_000;

/*
 * News of a watched ticket ends the wait at once. A new ticket joins at the next call, so waits are short, and shorter
 * still for a second after a task has begun to wait. Cancelling the call instead would take a fourth connection, and
 * behind a pooler a cancel can reach someone else's query.
 */
const WAIT = 0.1;
const BUSY_WAIT = 0.02;

/** Tells pool and directory tickets what has become of them. */
export class Watcher {
  readonly #link: Link;
  readonly #responseTimeout: number;
  readonly #report: (error: unknown) => void;
  readonly #tickets = new Set<Ticket>();
  #busyUntil = 0;
  #running = false;

  constructor(link: Link, responseTimeout: number, report: (error: unknown) => void) {
    this.#link = link;
    this.#responseTimeout = responseTimeout;
    this.#report = report;
  }

  add(ticket: Ticket): void {
    this.#tickets.add(ticket);
    if (ticket.status !== 'held') this.#busyUntil = now() + 1;
    if (!this.#running) void this.#run();
  }

  remove(ticket: Ticket): void {
    this.#tickets.delete(ticket);
  }

  async #run(): Promise<void> {
    this.#running = true;
    for (let failures = 0; ;) {
      const tickets = [...this.#tickets].filter((ticket) => ticket.active);
      if (tickets.length === 0) break;
      try {
        await this.#round(tickets);
        failures = 0;
      } catch (error) {
        if (tickets.some((ticket) => ticket.active)) this.#report(error);
        await sleep(backoff(failures++));
      }
    }
    this.#running = false;
  }

  async #round(tickets: Ticket[]): Promise<void> {
    const groups: Ticket[][] = [];
    for (let n = 0; n < tickets.length; n += MOST_TICKETS) groups.push(tickets.slice(n, n + MOST_TICKETS));
    try {
      for (const group of groups) {
        await this.#watch(group, groups.length > 1 || now() < this.#busyUntil ? BUSY_WAIT : WAIT);
      }
    } catch (error) {
      if (needsReconnect(error)) throw error;
      await isolate(groups, (some) => this.#watch(some, 0), this.#report);
      await sleep(WAIT);
    }
  }

  async #watch(tickets: Ticket[], wait: number): Promise<void> {
    const statement = sql`SELECT * FROM morphreg.watch(${array(tickets.map((ticket) => ticket.reveal()))}::text[],
      ${array(tickets.map(({ status }) => status))}::text[], ${interval(wait)}::interval)`;
    const news = await this.#link.run(
      ({ query }) => query<{ n: number; status: Status | 'ended'; fence: number | null }>(statement),
      { timeout: wait + this.#responseTimeout },
    );
    for (const { n, status, fence } of news) {
      if (status === 'ended') tickets[n - 1]?.lose(new LeaseLost('the lease has ended'));
      else tickets[n - 1]?.saw(status, fence);
    }
  }
}
