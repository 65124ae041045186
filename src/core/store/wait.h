/*
 * wait.h
 *	  Sleeping until something changes in a partition.
 */
#ifndef MORPHREG_WAIT_H
#define MORPHREG_WAIT_H

#include "core/store/store.h"

/* A channel is any number that sleeper and waker agree on, such as an address. */
#define ANY_CHANNEL 0
#define channel_of(pointer) ((uint64) (uintptr_t) (pointer))

extern TimestampTz wait_deadline(Duration wait);
extern void unlock_and_wait(Partition *part, uint64 channel, TimestampTz deadline);
extern void wake_waiters(Partition *part, uint64 channel);

extern void watch_store(Store *store);
extern void wait_for_store(Store *store, TimestampTz deadline);
extern void wake_watchers(Store *store);

extern void stop_waiting(void);

#endif
