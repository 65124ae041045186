import { Damaged, LeaseLost, needsReconnect, NotAllowed, NotInstalled, WrongShard } from './errors.js';
import { at, deferred, now, unless } from './time.js';

/** The part of a lease that a task may count on. The rest is its time to stop, and allows for clocks that drift. */
const TRUSTED = 0.9;

/** Errors after which a ticket is no use, however often it is tried. */
const REFUSALS = [WrongShard, Damaged, NotAllowed, NotInstalled];

export type Status = 'queued' | 'pending' | 'held' | 'unfiled';

/** A live ticket, and this process's own idea of how long it lasts. */
export class Ticket {
  readonly #text: string;
  readonly #lost = new AbortController();
  #changed = deferred();
  #deadline = 0;
  #stopTimer: (() => void) | undefined;
  #retired = false;

  /** In seconds. */
  readonly lease: number;
  /** Undefined for an idempotency key's ticket, which cannot be watched. */
  status: Status | undefined;
  fence = 0;
  renewAt = 0;
  /** How many statements with this ticket in them have failed in a row. */
  failures = 0;

  /** `sentAt` is a time before the server can have started the lease. */
  constructor(text: string, lease: number, sentAt: number) {
    this.#text = text;
    this.lease = lease;
    this.renewed(sentAt);
  }

  /** A method, so that no inspector or serializer comes across it. */
  reveal(): string {
    return this.#text;
  }

  /** Aborts with a LeaseLost. */
  get lost(): AbortSignal {
    return this.#lost.signal;
  }

  /** Goes by the clock, because a timer cannot fire while the event loop is blocked. */
  isLive(): boolean {
    if (now() >= this.#deadline) this.#expire();
    return !this.lost.aborted;
  }

  /** Whether the heartbeat and the watcher still have a use for it. */
  get active(): boolean {
    return !this.#retired;
  }

  renewed(sentAt: number): void {
    if (this.#retired) return;
    this.failures = 0;
    this.renewAt = sentAt + this.lease / 3;
    this.#deadline = sentAt + this.lease * TRUSTED;
    this.#stopTimer?.();
    this.#stopTimer = at(this.#deadline, () => this.#expire());
  }

  saw(status: Status, fence: number | null): void {
    this.status = status;
    this.fence = fence ?? 0;
    this.#wake();
  }

  /** Waits until the status is another, or the ticket is lost or retired. */
  async leaves(status: Status, signal?: AbortSignal): Promise<void> {
    while (this.status === status && this.active) await unless(signal, this.#changed.promise);
  }

  lose(reason: LeaseLost): void {
    if (this.#retired) return;
    this.retire();
    this.#lost.abort(reason);
  }

  retire(): void {
    this.#retired = true;
    this.#stopTimer?.();
    this.#wake();
  }

  #expire(): void {
    this.lose(new LeaseLost(`the lease of ${this.lease} seconds could not be renewed in time`));
  }

  #wake(): void {
    this.#changed.resolve();
    this.#changed = deferred();
  }
}

/**
 * Calls `attempt` for each group of tickets. One bad ticket fails a whole statement, so a group that fails is halved
 * until that ticket is alone. It is then lost, unless its trouble may pass. A connection's failure is thrown.
 */
export async function isolate(
  groups: Ticket[][],
  attempt: (tickets: Ticket[]) => Promise<void>,
  report: (error: unknown) => void,
  until = Infinity,
): Promise<void> {
  const left = groups.filter((group) => group.length > 0);
  do {
    const tickets = left.shift()?.filter((ticket) => ticket.active) ?? [];
    try {
      if (tickets.length > 0) await attempt(tickets);
    } catch (error) {
      if (needsReconnect(error)) throw error;
      const half = tickets.length >> 1;
      if (half > 0) left.unshift(tickets.slice(0, half), tickets.slice(half));
      else if (!REFUSALS.some((Refusal) => error instanceof Refusal)) report(error);
      else tickets[0]?.lose(new LeaseLost('the server refused the lease', { cause: error }));
    }
  } while (left.length > 0 && now() < until);
}
