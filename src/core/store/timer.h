/*
 * timer.h
 *	  Deadlines inside a partition.  A zeroed Timer is disarmed.
 */
#ifndef MORPHREG_TIMER_H
#define MORPHREG_TIMER_H

#include "core/store/store.h"

static inline bool
timer_is_armed(const Timer *timer)
{
	return timer->key != 0;
}

/* With the partition locked. */
extern void timer_arm(Partition *part, TimerKind kind, Timer *timer, TimestampTz when);
extern void timer_disarm(Partition *part, TimerKind kind, Timer *timer);
extern void timers_fire(Partition *part);

/* With or without the lock. */
extern TimestampTz partition_next_deadline(Partition *part);

/* With no partition locked. */
extern bool store_sweep(Store *store);
extern void store_sweep_step(Store *store);

#endif
