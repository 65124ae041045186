/*
 * partition.h
 *	  Locking a partition, and the timers that fire when it is locked.
 */
#ifndef MORPHREG_PARTITION_H
#define MORPHREG_PARTITION_H

#include "storage/latch.h"

#include "core/store/store.h"

/* How many records one hold of a lock may work through. */
#define BATCH_SIZE 256

extern int nwakeups;

extern void wake_at_unlock(Latch *latch);
extern void send_wakeups(void);

static inline void
partition_unlock(Partition *part)
{
	LWLockRelease(part->lock);
	if (unlikely(nwakeups > 0))
		send_wakeups();
}

extern Partition *partition_lock(Partition *part);
extern void partition_yield(Partition *part);
extern void partition_pause(Partition *part);
extern void partitions_lock(Partition *one, Partition *other);
extern void partitions_unlock(Partition *one, Partition *other);

/* A zeroed Timer is disarmed. */
static inline bool
timer_is_armed(const Timer *timer)
{
	return timer->key != 0;
}

extern void timer_arm(Partition *part, TimerKind kind, Timer *timer, TimestampTz when);
extern void timer_disarm(Partition *part, TimerKind kind, Timer *timer);
extern TimestampTz first_timer(Partition *part, TimerKind kind);

/* With no partition locked. */
extern bool store_sweep(Store *store);
extern void store_sweep_step(Store *store);

#endif
