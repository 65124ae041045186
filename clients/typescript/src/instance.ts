import { interval, rows, sql, type Connection } from './driver.js';
import { Busy, HostGone, LeaseLost, WrongState } from './errors.js';
import { encode } from './json.js';
import type { Lease } from './pool.js';
import { guard, leaseOf, runBlock, throwIfRefused, timedOut, type Runtime, type WaitOptions } from './runtime.js';
import { Ticket } from './ticket.js';

export interface InstanceOptions extends WaitOptions {
  /** Seconds for which a host that has died keeps its key. By default 30. */
  lease?: number | undefined;
  /** A label that is stored if this call creates the instance. */
  owner?: string | undefined;
}

/** This task builds the instance, and has it until its block ends. `fence` is the instance's id. */
export interface Host<State> extends Lease {
  readonly isHost: true;
  /** Says that the instance is built, and lets the followers in. Call it once. */
  readonly settle: (state: State) => Promise<void>;
}

/** Another task is the host. When it is gone, `signal` aborts with a HostGone. */
export interface Follower<State> extends Lease {
  readonly isHost: false;
  /** As it was when the block began. */
  readonly state: State;
  readonly owner: string | null;
  /** Frees the key for a successor, say because the host does not answer. */
  readonly unfile: () => Promise<void>;
}

export type Instance<State = unknown> = Host<State> | Follower<State>;

interface Found {
  state: unknown;
  owner: string | null;
}

interface Acquired extends Found {
  id: number;
  ticket: string;
  created: boolean;
  hydration: string | null;
}

function gone(isHost: boolean): LeaseLost {
  return isHost ? new LeaseLost('the instance has lost its key') : new HostGone("the instance's host is gone");
}

function findFiled(id: number) {
  return sql`SELECT state, owner FROM morphreg.instance_find(${id}::bigint) WHERE key IS NOT NULL`;
}

/** The server's guard passes for an instance that has lost its key, though a successor may be running. */
async function guardFiled(ticket: Ticket, { id, created }: Acquired, tx: Connection): Promise<void> {
  await guard(ticket, tx);
  if ((await rows(tx, findFiled(id))).length > 0) return;
  const reason = gone(created);
  ticket.lose(reason);
  throw reason;
}

function settler(runtime: Runtime, ticket: Ticket, signal: AbortSignal): (state: unknown) => Promise<void> {
  let called = false;
  return async (state) => {
    if (called) throw new WrongState('an instance can be settled only once');
    const statement = sql`SELECT morphreg.instance_settle(${ticket.reveal()}, true, ${encode(state)}::jsonb)`;
    called = true;
    try {
      await runtime.retry(async () => {
        await runtime.call(statement, signal);
        // Its false cannot tell a repeat after a lost reply from a failure, so ask.
        const [seen] = await runtime.call<{ status: string }>(
          sql`SELECT status FROM morphreg.watch(ARRAY[${ticket.reveal()}])`,
          signal,
        );
        if (seen?.status === 'pending') throw new Busy('an earlier try has not ended yet');
        if (seen?.status === 'held') return;
        const reason = gone(true);
        ticket.lose(reason);
        throw reason;
      }, signal);
    } catch (error) {
      called = false;
      throw error;
    }
  };
}

export function instance<State, T>(
  runtime: Runtime,
  type: string,
  key: string,
  work: (instance: Instance<State>) => T | PromiseLike<T>,
  options: InstanceOptions,
): Promise<T> {
  const what = `the host of ${JSON.stringify(key)}`;
  const undo = ({ ticket }: Acquired) => runtime.giveBack(sql`SELECT morphreg.instance_release(${ticket})`);

  return runtime.task(what, options, async (signal, waiting) => {
    const { owner } = options;
    const lease = leaseOf(options);
    const statement = sql`SELECT * FROM morphreg.instance_acquire(${type}, ${key}, owner => ${owner},
      lease => ${interval(lease)}::interval, host => true)`;

    // If the build that a task waits for fails, it asks again, and may be the host then.
    for (;;) {
      const { row, sentAt } = await runtime.take({ statement, signal: waiting, undo });
      const ticket = new Ticket(row.ticket, lease, sentAt);
      try {
        const pending = row.hydration === 'pending';
        ticket.saw(pending ? 'pending' : 'held', row.id);
        runtime.keep(ticket);
        void (async () => {
          await ticket.leaves('pending');
          await ticket.leaves('held');
          ticket.lose(gone(row.created));
        })();

        let found: Found | undefined = row;
        if (pending && !row.created) {
          if (options.timeout === 0) throw timedOut(what);
          await ticket.leaves('pending', waiting);
          [found] = ticket.status === 'held' ? await runtime.call<Found>(findFiled(row.id), waiting) : [];
        }
        if (found && ticket.isLive()) {
          const { state, owner } = found;
          const unfile = async () => {
            await runtime.call(sql`SELECT morphreg.instance_unfile(${row.ticket})`);
          };
          const result = await runBlock(ticket, signal, (signal) => {
            const shared = { fence: row.id, signal, guard: (tx: Connection) => guardFiled(ticket, row, tx) };
            return row.created
              ? work({ ...shared, isHost: true, settle: settler(runtime, ticket, signal) })
              : work({ ...shared, isHost: false, state: state as State, owner, unfile });
          });
          // For a follower, outliving the host is an ordinary end.
          if (row.created && !ticket.isLive()) ticket.lost.throwIfAborted();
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
