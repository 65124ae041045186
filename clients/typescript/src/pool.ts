import { interval, sql, type Connection } from './driver.js';
import { guard, leaseOf, runBlock, throwIfRefused, timedOut, type Runtime, type WaitOptions } from './runtime.js';
import { Ticket } from './ticket.js';

export interface HoldOptions extends WaitOptions {
  /** Higher goes first. By default 0. */
  priority?: number | undefined;
  /** How many places to take. By default 1. */
  weight?: number | undefined;
  /** Seconds for which the room outlives a process that has died. By default 30. */
  lease?: number | undefined;
  /** A label in the views `pool_sessions` and `pool_holds`. */
  node?: string | undefined;
}

export interface Lease {
  /** Higher than that of every earlier holder. */
  readonly fence: number;
  /** Aborts when the work must stop. If the lease is lost, its reason is a LeaseLost. */
  readonly signal: AbortSignal;
  /** Throws LeaseLost, or keeps any successor out until the transaction `tx` ends. */
  readonly guard: (tx: Connection) => Promise<void>;
}

interface Request {
  status: 'held' | 'queued';
  ticket: string;
  fence: number | null;
}

export function hold<T>(
  runtime: Runtime,
  identity: string,
  work: (lease: Lease) => T | PromiseLike<T>,
  options: HoldOptions,
): Promise<T> {
  const what = `room in the pool ${JSON.stringify(identity)}`;
  const undo = ({ ticket }: Request) => runtime.giveBack(sql`SELECT morphreg.pool_close(${ticket})`);

  return runtime.task(what, options, async (signal, waiting) => {
    const { priority, weight, node } = options;
    const lease = leaseOf(options);
    const statement = sql`SELECT * FROM morphreg.pool_enqueue(${identity}, ${interval(lease)}::interval,
      ${priority}::bigint, ${weight}::bigint, ${node})`;

    // A restart forgets the queue, and then the task joins it again.
    for (;;) {
      const { row, sentAt } = await runtime.take({ statement, signal: waiting, undo });
      const ticket = new Ticket(row.ticket, lease, sentAt);
      try {
        ticket.saw(row.status, row.fence);
        if (row.status === 'queued' && options.timeout === 0) throw timedOut(what);
        runtime.keep(ticket);
        await ticket.leaves('queued', waiting);
        if (ticket.isLive()) {
          const result = await runBlock(ticket, signal, (signal) =>
            work({ fence: ticket.fence, signal, guard: (tx) => guard(ticket, tx) }),
          );
          if (!ticket.isLive()) ticket.lost.throwIfAborted();
          return result;
        }
        throwIfRefused(ticket);
      } finally {
        void runtime.forget(ticket);
        await undo(row);
      }
    }
  });
}
