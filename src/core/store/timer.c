/*
 * timer.c
 *	  Deadlines inside a partition.
 *
 * No process runs timers.  Whoever locks a partition fires those that are due, a
 * waiter sleeps no longer than its partition's next one, and a call that speaks for
 * a whole store sweeps it first.
 */
#include "postgres.h"

#include "common/pg_prng.h"
#include "utils/timestamp.h"

#include "core/pg/settings.h"
#include "core/store/timer.h"
#include "core/store/wait.h"
#include "core/ticket/ticket.h"

static inline pg_atomic_uint64 *
bound_of(Store *store, TimerKind kind, int partition)
{
	return &store->shared->timer_bounds[kind][partition];
}

static inline TimestampTz
read_bound(Store *store, TimerKind kind, int partition)
{
	return (TimestampTz) pg_atomic_read_u64(bound_of(store, kind, partition));
}

/* Timers set to this moment or an earlier one are due. */
static inline TimestampTz
horizon(const Store *store, TimerKind kind, TimestampTz now)
{
	if (kind == TIMER_AGE && store->max_age_ms != NULL)
		return now - setting_duration(*store->max_age_ms);
	return now;
}

void
timer_disarm(Partition *part, TimerKind kind, Timer *timer)
{
	if (!timer_is_armed(timer))
		return;
	minheap_remove(&part->timers[kind], timer);
	timer->key = 0;
}

void
timer_arm(Partition *part, TimerKind kind, Timer *timer, TimestampTz when)
{
	Store *store = store_of(part);

	timer_disarm(part, kind, timer);
	minheap_add(&part->timers[kind], timer, when != 0 ? when : 1);
	if (when >= read_bound(store, kind, part->number))
		return;

	pg_atomic_write_u64(bound_of(store, kind, part->number), when);
	if (kind != TIMER_AGE)
	{
		/* Sleepers have set their alarms too late. */
		wake_waiters(part, ANY_CHANNEL);
		wake_watchers(store);
	}
}

void
timers_fire(Partition *part)
{
	Store *store = store_of(part);

	for (int kind = 0; kind < NUM_TIMER_KINDS; kind++)
	{
		TimestampTz due = horizon(store, kind, part->now);
		Timer *timer;

		if (likely(read_bound(store, kind, part->number) > due))
			continue;

		while ((timer = part->timers[kind].least) != NULL && timer->key <= due)
		{
			timer_disarm(part, kind, timer);
			if (kind == TIMER_LEASE)
				ticket_lapse(part, timer);
			else
				store->timer_fired(part, kind, timer);
		}
		pg_atomic_write_u64(bound_of(store, kind, part->number),
							timer ? timer->key : NEVER);
	}
}

/* Never later than the true one. */
TimestampTz
partition_next_deadline(Partition *part)
{
	TimestampTz lease = read_bound(store_of(part), TIMER_LEASE, part->number);
	TimestampTz other = read_bound(store_of(part), TIMER_DEADLINE, part->number);

	return Min(lease, other);
}

static bool
sweep_range(Store *store, int first, int end)
{
	TimestampTz now = GetCurrentTimestamp();
	bool swept = false;

	for (int kind = 0; kind < NUM_TIMER_KINDS; kind++)
	{
		TimestampTz due = horizon(store, kind, now);

		for (int i = first; i < end; i++)
			if (read_bound(store, kind, i) <= due)
			{
				partition_unlock(partition_lock(store_partition(store, i)));
				swept = true;
			}
	}
	return swept;
}

/* Fires every timer that is due.  False if there was certainly none. */
bool
store_sweep(Store *store)
{
	return sweep_range(store, 0, NUM_PARTITIONS);
}

/* Sweeps one partition, so that ordinary traffic reaches them all in turn. */
void
store_sweep_step(Store *store)
{
	static int next = -1;

	if (next < 0)
		next = (int) (pg_prng_uint32(&pg_global_prng_state) % NUM_PARTITIONS);
	next = (next + 1) % NUM_PARTITIONS;
	sweep_range(store, next, next + 1);
}
