/*
 * watch.h
 *	  Waiting for any of many records to change.
 */
#ifndef MORPHREG_WATCH_H
#define MORPHREG_WATCH_H

#include "core/store/wait.h"

/* Names what is watched: any number that watcher and waker agree on. */
typedef uint64 Channel;

#define channel_of(pointer) ((Channel) (uintptr_t) (pointer))

extern void watch_init(void);

/*
 * Begin, lock and look at each record in turn, and add its channel while it is locked.
 * Then either sleep and begin again, or end.
 */
extern void watch_begin(TimestampTz deadline);
extern void watch_channel(Channel channel, TimestampTz alarm);
extern void watch_sleep(Store *store);
extern void watch_end(void);

/* With the record's partition locked. */
extern void wake_watchers(Channel channel, TimestampTz when);

#endif
