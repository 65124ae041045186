export { append, type ChainRecord } from './chain.js';
export { Client } from './client.js';
export type { Connection, Id, Transaction } from './driver.js';
export {
  Abandoned,
  Busy,
  Closed,
  Conflict,
  Damaged,
  Failed,
  HostGone,
  InvalidArgument,
  LeaseLost,
  LimitExceeded,
  Mismatch,
  MorphregError,
  NotAllowed,
  NotDone,
  NotInstalled,
  OutOfMemory,
  ReadOnly,
  Timeout,
  Unavailable,
  UnknownPool,
  WrongShard,
  WrongState,
} from './errors.js';
export type { Follower, Host, Instance, InstanceOptions } from './instance.js';
export type { KeyOptions, Result } from './keys.js';
export type { Connect } from './link.js';
export { runOnce, type OnceOptions } from './once.js';
export type { Attempt, OutsideOptions } from './outside.js';
export type { HoldOptions, Lease } from './pool.js';
export type { Permit, RateOptions } from './rate.js';
export { admit, resolve, type Match } from './ring.js';
export type { ClientOptions, WaitOptions } from './runtime.js';
