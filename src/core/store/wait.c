/*
 * wait.c
 *	  Sleeping until something changes in a partition.
 *
 * A wake-up grants nothing: the sleeper locks the partition and looks again.  So a
 * backend that dies between the two takes nothing with it.
 */
#include "postgres.h"

#include "libpq/libpq-be.h"
#include "libpq/libpq.h"
#include "utils/timestamp.h"

#include "core/pg/txn.h"
#include "core/store/timer.h"
#include "core/store/wait.h"

/* The partition whose list of waiters this backend is on. */
static Partition *waiting_in = NULL;

/* A call that must answer at once gets a deadline that has always passed. */
TimestampTz
wait_deadline(Duration wait)
{
	return wait > 0 ? GetCurrentTimestamp() + wait : DT_NOBEGIN;
}

static void
start_waiting(Partition *part, uint64 channel)
{
	BackendSlot *me = my_backend_slot();

	Assert(waiting_in == NULL);
	me->wait_channel = channel;
	me->latch = MyLatch;
	dlist_push_tail(&part->waiters, &me->wait_link);
	waiting_in = part;
	txn_mark_used();
}

/* Also called on abort, which is how an error leaves a wait. */
void
stop_waiting(void)
{
	if (waiting_in == NULL)
		return;
	LWLockAcquire(waiting_in->lock, LW_EXCLUSIVE);
	dlist_delete(&my_backend_slot()->wait_link);
	LWLockRelease(waiting_in->lock);
	waiting_in = NULL;
}

static void
sleep_until(Store *store, TimestampTz deadline)
{
	bool watch_client = MyProcPort != NULL && WaitEventSetCanReportClosed();
	TimestampTz now = GetCurrentTimestamp();
	int64 timeout = deadline > now ? Min((deadline - now + 999) / 1000, INT_MAX) : 0;

	if (store->wait_event == 0)
		store->wait_event = compat_wait_event(store->wait_event_name);

	(void) WaitLatchOrSocket(MyLatch,
							 WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH |
								 (watch_client ? WL_SOCKET_CLOSED : 0),
							 watch_client ? MyProcPort->sock : PGINVALID_SOCKET,
							 (long) timeout, store->wait_event);
	ResetLatch(MyLatch);
	stop_waiting();

	/*
	 * A set latch hides a closed socket, and a client that has gone must win nothing.
	 */
	if (watch_client && !pq_check_connection())
	{
		ClientConnectionLost = true;
		InterruptPending = true;
	}
	CHECK_FOR_INTERRUPTS();
	recheck_scope();
}

/* Returns, unlocked, when it is worth looking again. */
void
unlock_and_wait(Partition *part, uint64 channel, TimestampTz deadline)
{
	TimestampTz next_timer = partition_next_deadline(part);

	start_waiting(part, channel);
	partition_unlock(part);
	sleep_until(store_of(part), Min(deadline, next_timer));
}

void
wake_waiters(Partition *part, uint64 channel)
{
	dlist_iter iter;

	dlist_foreach (iter, &part->waiters)
	{
		BackendSlot *waiter = dlist_container(BackendSlot, wait_link, iter.cur);

		if (channel == ANY_CHANNEL || channel == waiter->wait_channel)
			SetLatch(waiter->latch);
	}
}

/*
 * To wait on many partitions: watch the store, look at each of them, and then either
 * wait_for_store() or stop_waiting().
 */
void
watch_store(Store *store)
{
	Partition *watchers = store_partition(store, WATCHERS_PARTITION);

	LWLockAcquire(watchers->lock, LW_EXCLUSIVE);
	start_waiting(watchers, ANY_CHANNEL);
	LWLockRelease(watchers->lock);
}

void
wait_for_store(Store *store, TimestampTz deadline)
{
	store_sweep(store);
	for (int i = 0; i < NUM_PARTITIONS; i++)
	{
		TimestampTz next_timer = partition_next_deadline(store_partition(store, i));

		deadline = Min(deadline, next_timer);
	}
	sleep_until(store, deadline);
}

void
wake_watchers(Store *store)
{
	Partition *watchers = store_partition(store, WATCHERS_PARTITION);

	/* Either a new watcher sees our change, or we see the watcher. */
	pg_memory_barrier();
	if (dlist_is_empty(&watchers->waiters))
		return;
	LWLockAcquire(watchers->lock, LW_SHARED);
	wake_waiters(watchers, ANY_CHANNEL);
	LWLockRelease(watchers->lock);
}
