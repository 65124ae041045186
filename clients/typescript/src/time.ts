/** Time and cancellation. Times are seconds on the monotonic clock. */

import { InvalidArgument } from './errors.js';

const LONGEST_TIMER = 86_400;

type Stop = () => void;

export function now(): number {
  return performance.now() / 1000;
}

export function positive(name: string, seconds: number): number {
  if (!Number.isFinite(seconds) || seconds <= 0) {
    throw new InvalidArgument(`${name} must be a positive, finite number of seconds`);
  }
  return seconds;
}

export function notNegative(name: string, seconds: number): number {
  if (typeof seconds !== 'number' || !(seconds >= 0)) {
    throw new InvalidArgument(`${name} must be a number of seconds, 0 or more`);
  }
  return seconds;
}

/** Unlike setTimeout, this is never early, and takes any length. */
export function at(time: number, action: () => void): Stop {
  const arm = (): NodeJS.Timeout =>
    setTimeout(
      () => {
        if (now() >= time) action();
        else timer = arm();
      },
      Math.ceil(Math.min(Math.max(time - now(), 0), LONGEST_TIMER) * 1000),
    );
  let timer = arm();
  return () => clearTimeout(timer);
}

// Thousands of tasks may share a signal, and Node warns of a leak at the eleventh listener.
const listeners = new WeakMap<AbortSignal, Set<() => void>>();

/** Calls `action` when the signal aborts, or now if it has. */
export function onAbort(signal: AbortSignal | undefined, action: (reason: Error) => void): Stop {
  if (signal?.aborted) action(signal.reason as Error);
  if (!signal || signal.aborted) return () => undefined;

  const all = listeners.get(signal) ?? new Set();
  if (!listeners.has(signal)) {
    listeners.set(signal, all);
    signal.addEventListener('abort', () => {
      for (const each of all) each();
    });
  }
  const listener = () => action(signal.reason as Error);
  all.add(listener);
  return () => all.delete(listener);
}

/** Rejects as soon as the signal aborts. What the promise stands for goes on. */
export function unless<T>(signal: AbortSignal | undefined, promise: Promise<T>): Promise<T> {
  return new Promise((resolve, reject) => {
    const stop = onAbort(signal, reject);
    void promise.then(resolve, reject).finally(stop);
  });
}

export async function sleep(seconds: number, signal?: AbortSignal): Promise<void> {
  let stop: Stop | undefined;
  try {
    await unless(signal, new Promise<void>((resolve) => (stop = at(now() + seconds, resolve))));
  } finally {
    stop?.();
  }
}

/** Waits for a promise to settle either way, but no longer than `seconds`. */
export function atMost(seconds: number, promise: Promise<unknown>): Promise<void> {
  return new Promise((resolve) => {
    const stop = at(now() + seconds, resolve);
    const done = () => {
      stop();
      resolve();
    };
    promise.then(done, done);
  });
}

/** The pause before another try: from 20 ms up to half a second, and different in each task. */
export function backoff(tries: number): number {
  return Math.min(0.02 * 2 ** tries, 0.5) * (0.5 + Math.random() / 2);
}

/** Runs `body` with a signal that follows the given ones until it returns. */
export async function following<T>(
  signals: (AbortSignal | undefined)[],
  body: (controller: AbortController) => Promise<T>,
): Promise<T> {
  const controller = new AbortController();
  const stops = signals.map((signal) => onAbort(signal, (reason) => controller.abort(reason)));
  try {
    controller.signal.throwIfAborted();
    return await body(controller);
  } finally {
    for (const stop of stops) stop();
  }
}

export interface Deferred<T> {
  promise: Promise<T>;
  resolve: (value: T) => void;
  reject: (reason: unknown) => void;
}

/** A rejection that nobody waits for is not an unhandled one. */
export function deferred<T = void>(): Deferred<T> {
  const result = {} as Deferred<T>;
  result.promise = new Promise((resolve, reject) => Object.assign(result, { resolve, reject }));
  result.promise.catch(() => undefined);
  return result;
}
