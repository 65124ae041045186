import { interval, sql } from './driver.js';
import { InvalidArgument } from './errors.js';
import type { Session } from './link.js';
import { timedOut, type Runtime, type WaitOptions } from './runtime.js';
import { deferred, now, positive, sleep, unless } from './time.js';

export interface RateOptions extends WaitOptions {
  /** The units to take, or an estimate of them. By default 1. */
  cost?: number | undefined;
  /** The size of the bucket. By default the limit. */
  burst?: number | undefined;
}

export interface Permit {
  /** Says how many units were really used, and takes or returns the difference. */
  readonly settle: (used: number) => Promise<void>;
}

interface Answer {
  allowed: boolean;
  delay: number | null;
}

/*
 * The tasks that wait for one key stand in line here, and only the first reserves its units in the server. Units that
 * a cancelled task returns are handed out at the back of the server's line, on top of those reserved there. So if all
 * reserved at once, a wave of cancellations would let twice the limit through.
 */
export class Rates {
  readonly #runtime: Runtime;
  readonly #lastInLine = new Map<string, Promise<unknown>>();

  constructor(runtime: Runtime) {
    this.#runtime = runtime;
  }

  wait(key: string, limit: number, period: number, options: RateOptions): Promise<Permit> {
    const runtime = this.#runtime;
    const what = `the rate limit ${JSON.stringify(key)}`;

    return runtime.task(what, options, async (signal, waiting) => {
      const { cost = 1, burst, timeout = Infinity } = options;
      const every = interval(positive('period', period));
      const deadline = now() + timeout;

      // A reply can be lost. Taking twice errs on the side of the limit, and returning twice would not.
      const adjust = async (units: number): Promise<void> => {
        const statement = sql`SELECT morphreg.rate_adjust(${key}, ${limit}::bigint, ${every}::interval,
          ${units}::bigint, ${burst}::bigint)`;
        let sent = false;
        await runtime.persist(async ({ query }) => {
          if (sent && units < 0) return;
          sent = true;
          await query(statement);
        });
      };
      const take = async ({ query }: Session): Promise<Answer | undefined> => {
        const [answer] = await query<Answer>(sql`SELECT allowed, delay FROM morphreg.rate_take(${key}, ${limit}::bigint,
          ${every}::interval, ${cost}::bigint, ${burst}::bigint, ${interval(Math.max(deadline - now(), 0))}::interval)`);
        return answer;
      };
      const reserve = async (): Promise<void> => {
        const taking = runtime.persist(take, { signal: waiting });
        try {
          const answer = await unless(waiting, taking);
          if (typeof answer?.delay !== 'number') throw new InvalidArgument(`cost is above the burst of ${what}`);
          if (!answer.allowed) throw timedOut(what);
          if (answer.delay > 0) await sleep(answer.delay, signal);
        } catch (error) {
          const late = taking.then(
            (answer) => (answer?.allowed ? adjust(-cost) : undefined),
            () => undefined,
          );
          runtime.track(late).catch(runtime.report);
          throw error;
        }
      };
      await (timeout === 0 ? reserve() : this.#inTurn(key, waiting, reserve));

      let paid = cost;
      return {
        settle: async (used) => {
          if (!Number.isSafeInteger(used) || used < 0)
            throw new InvalidArgument('used must be a whole number, 0 or more');
          const more = used - paid;
          paid = used;
          if (more !== 0) await runtime.track(adjust(more));
        },
      };
    });
  }

  async #inTurn(key: string, waiting: AbortSignal, body: () => Promise<void>): Promise<void> {
    const ahead = this.#lastInLine.get(key) ?? Promise.resolve();
    const done = deferred();
    const mine = ahead.then(() => done.promise);
    this.#lastInLine.set(key, mine);
    void mine.then(() => this.#lastInLine.get(key) === mine && this.#lastInLine.delete(key));
    try {
      await unless(waiting, ahead);
      await body();
    } finally {
      done.resolve();
    }
  }
}
