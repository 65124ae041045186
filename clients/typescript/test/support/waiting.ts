import assert from 'node:assert/strict';
import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';

export async function until(condition: () => unknown): Promise<void> {
  const deadline = performance.now() + 60_000;
  while (!(await condition())) {
    assert.ok(performance.now() < deadline, `never came true: ${condition.toString()}`);
    await sleep(15);
  }
}

export interface Gate<T> {
  opened: Promise<T>;
  open: (value: T) => void;
}

export function gate<T = void>(): Gate<T> {
  const result = {} as Gate<T>;
  result.opened = new Promise((resolve) => (result.open = resolve));
  return result;
}

export async function aborted(signal: AbortSignal): Promise<unknown> {
  if (!signal.aborted) await once(signal, 'abort');
  return signal.reason;
}

/** For a promise that is looked at later, and must not count as unhandled meanwhile. */
export function later<T>(promise: Promise<T>): Promise<T> {
  promise.catch(() => undefined);
  return promise;
}

export interface Inside<Handle> {
  handle: Handle;
  /** Settles as the call does. */
  done: Promise<unknown>;
  leave: (result?: unknown) => Promise<unknown>;
}

/** Stays in a block until told to leave, or until its signal aborts. */
export async function enter<Handle extends { signal: AbortSignal }>(
  call: (block: (handle: Handle) => Promise<unknown>) => Promise<unknown>,
): Promise<Inside<Handle>> {
  const entered = gate<Handle>();
  const exit = gate<unknown>();
  const done = later(
    call((handle) => {
      entered.open(handle);
      return Promise.race([exit.opened, aborted(handle.signal).then(() => handle.signal.throwIfAborted())]);
    }),
  );
  const handle = await Promise.race([entered.opened, done.then(() => entered.opened)]);
  return {
    handle,
    done,
    leave(result) {
      exit.open(result);
      return done;
    },
  };
}

export const never = (): never => assert.fail('this must not run');
