/*
 * open.c
 *	  Opening sessions, and waiting in turn for room.
 *
 * Room is never handed to a waiter.  Its place in the queue keeps later callers off,
 * and it takes the room itself when it wakes.  So a waiter that is cancelled or
 * killed has nothing to give back: its leaving wakes the next.
 */
#include "postgres.h"

#include "core/pg/txn.h"
#include "core/store/wait.h"
#include "core/ticket/ids.h"
#include "pool/records.h"

/* This backend's place in a queue.  An error leaves the queue by the abort. */
static struct
{
	TxnAction action;
	Partition *part;
	Pool *pool; /* the arrival keeps it in memory */
	Arrival *arrival;
} my_place;

static void
remove_arrival(void)
{
	Partition *part = my_place.part;

	dlist_delete(&my_place.arrival->link);
	blob_free(part->arena, &my_place.arrival->labels);
	block_free(part->arena, my_place.arrival);
	my_place.arrival = NULL;
	my_place.pool->narrivals--;
	store_count(&pool_store, METRIC_WAITING, -1);
	pool_notify(part, my_place.pool, false);
}

static void
leave_queue_on_abort(TxnAction *action, SubTransactionId aborted)
{
	partition_lock(my_place.part);
	remove_arrival();
	pool_tidy(my_place.part, my_place.pool);
	partition_unlock(my_place.part);
}

static const TxnActionType arrival_action = {.rollback = leave_queue_on_abort};

static void
leave_queue(void)
{
	if (my_place.arrival == NULL)
		return;
	txn_remove(&my_place.action);
	remove_arrival();
}

/* False if memory is full. */
static bool
join_queue(const PoolRef *ref, Bytes labels)
{
	Arena *arena = ref->part->arena;
	Arrival *arrival;

	if (my_place.arrival != NULL)
		return true;
	arrival = block_alloc(arena);
	if (arrival == NULL)
		return false;
	if (!blob_store(arena, &arrival->labels, labels))
	{
		block_free(arena, arrival);
		return false;
	}
	arrival->since = ref->part->now;
	arrival->pid = MyProcPid;
	arrival->is_claimant = claimed_by_me(&ref->pool->claim);
	dlist_push_tail(&ref->pool->arrivals, &arrival->link);
	ref->pool->narrivals++;
	store_count(&pool_store, METRIC_WAITING, 1);
	pool_tidy(ref->part, ref->pool);

	my_place.part = ref->part;
	my_place.pool = ref->pool;
	my_place.arrival = arrival;
	txn_add(&my_place.action, &arrival_action);
	return true;
}

static bool
has_room_after(Capacity capacity, int32 ahead)
{
	return capacity.room - capacity.placements > ahead;
}

/*
 * A waiter lets those ahead go first even when there is room for it too, so that
 * slots and fences go out in order.  It only leaves them a place, without waiting, at
 * its deadline, or if they have no room under the limits that they see.
 */
static bool
is_my_turn(Pool *pool, Capacity capacity, bool placed, bool last_chance)
{
	int32 ahead = 0;
	dlist_iter iter;

	if (placed)
		return capacity.room > 0;
	if (my_place.arrival == NULL)
		return capacity.admits > 0;

	dlist_foreach (iter, &pool->arrivals)
	{
		Arrival *other = dlist_container(Arrival, link, iter.cur);

		if (other == my_place.arrival || !has_room_after(capacity, ahead))
			break;
		if (!last_chance &&
			has_room_after(pool_measure_as(pool, other->is_claimant), ahead))
			return false;
		ahead++;
	}
	return has_room_after(capacity, ahead);
}

/* NULL if memory is full. */
static Session *
open_session(const PoolRef *ref, const Applicant *applicant, const Reading *reading)
{
	Session *session = session_alloc(ref->part, ref->pool,
									 applicant->share ? applicant->branch : NO_BYTES);
	Slot *slot = NULL;

	if (session == NULL)
		return NULL;
	if (reading->idle > 0 || reading->slots < reading->size)
	{
		slot = slot_take(ref->part, ref->pool, reading, applicant->branch);
		if (slot == NULL)
		{
			entry_destroy(ref->part, &session->entry);
			return NULL;
		}
		if (applicant->branch.data != NULL)
			branch_remember(ref->part, ref->pool, applicant->branch, slot);
	}
	session_start(ref->part, session, slot, false);
	store_count(&pool_store, METRIC_OPENED, 1);
	return session;
}

static Opening
issue(Partition *part, Session *session, PoolTicket *ticket,
	  const TicketRequest *request)
{
	const Slot *slot = session->slot;
	Opening opening = {.outcome = slot ? OPEN_SLOT : OPEN_OVERFLOW,
					   .slot = slot ? slot->number : 0,
					   .warm = slot && slot->warm,
					   .fence = (int64) session->handle.id};

	if (session->holders.live > 0)
	{
		opening.outcome = OPEN_RESUMED;
		opening.warm = true;
	}
	ticket_issue(part, &ticket->ticket, request, &session->holders);
	return opening;
}

/* Joins the session, or opens one if it is NULL.  False if memory is full. */
static bool
grant(const PoolRef *ref, const Applicant *applicant, const TicketRequest *request,
	  Bytes labels, Session *session, const Reading *reading, Opening *opening)
{
	PoolTicket *ticket = pool_ticket_alloc(ref->part, labels);
	WorkNode *node;

	if (ticket == NULL)
		return false;
	if (session == NULL)
		session = open_session(ref, applicant, reading);
	if (session == NULL)
	{
		pool_ticket_free(ref->part, ticket);
		return false;
	}
	*opening = issue(ref->part, session, ticket, request);

	node = node_find(ref->part, applicant);
	if (node != NULL)
		node_end_wait(ref->part, node);

	/* Whoever waits for this branch can resume it now. */
	if (opening->outcome != OPEN_RESUMED && session->entry.kind == KIND_SHARED_SESSION)
		pool_notify(ref->part, ref->pool, true);
	return true;
}

/* False if memory is full. */
static bool
refuse(const PoolRef *ref, const Applicant *applicant, const Reading *reading,
	   Opening *opening)
{
	if (is_scheduled(applicant) && !node_hold(ref->part, ref->pool, applicant, reading))
		return false;
	*opening = (Opening){.outcome = OPEN_EXHAUSTED, .refusal = *reading};
	store_count(&pool_store, METRIC_EXHAUSTED, 1);
	return true;
}

Opening
pool_open(const Applicant *applicant, const TicketRequest *request, Duration wait)
{
	PoolRef ref = pool_ref(applicant->scope, applicant->identity);
	TimestampTz deadline = wait_deadline(wait);
	Bytes labels = applicant_labels(applicant);
	Opening opening;

	for (;;)
	{
		Pool *pool;
		WorkNode *node;
		Session *session;
		Capacity capacity;
		bool placed;
		bool last_chance;
		bool answered = false;

		ids_prepare();
		pool = pool_lock_defined(&ref);
		node = node_find(ref.part, applicant);
		placed = node_is_placed_in(node, pool);
		capacity = placed ? pool_measure_for_placed(node) : pool_measure(pool);
		session =
			session_to_resume(ref.part, pool, applicant->branch, applicant->share);
		last_chance = ref.part->now >= deadline;

		if (session != NULL || is_my_turn(pool, capacity, placed, last_chance))
			answered = grant(&ref, applicant, request, labels, session,
							 &capacity.reading, &opening);
		else if (last_chance)
			answered = refuse(&ref, applicant, &capacity.reading, &opening);
		else if (join_queue(&ref, labels))
		{
			unlock_and_wait(ref.part, channel_of(my_place.arrival), deadline);
			continue;
		}

		if (answered)
			break;
		pool_unlock(&ref);
		pool_make_room(&ref);
	}
	leave_queue();
	pool_unlock(&ref);

	if (is_scheduled(applicant))
		node_gather(&ref, applicant, true);
	return opening;
}

/* False if memory is full. */
static bool
claim_slot(const PoolRef *ref, Slot *slot, const TicketRequest *request,
		   Opening *opening)
{
	PoolTicket *ticket = pool_ticket_alloc(ref->part, NO_BYTES);
	Session *session = ticket ? session_alloc(ref->part, ref->pool, NO_BYTES) : NULL;

	if (session == NULL)
	{
		if (ticket != NULL)
			pool_ticket_free(ref->part, ticket);
		slot_return(ref->part, ref->pool, slot);
		return false;
	}
	session_start(ref->part, session, slot, true);
	*opening = issue(ref->part, session, ticket, request);
	return true;
}

/* False if no slot is due. */
bool
pool_maintain(const Applicant *applicant, const TicketRequest *request,
			  Duration older_than, Opening *opening)
{
	PoolRef ref = pool_ref(applicant->scope, applicant->identity);

	for (;; pool_make_room(&ref))
	{
		Capacity capacity;
		Slot *slot = NULL;
		bool claimed;

		ids_prepare();
		capacity = pool_measure(pool_lock_defined(&ref));
		if (capacity.reading.idle > 0 && capacity.admits > 0)
			slot = slot_take_for_maintenance(ref.pool, ref.part->now - older_than);
		claimed = slot != NULL && claim_slot(&ref, slot, request, opening);
		pool_unlock(&ref);
		if (slot == NULL || claimed)
			return claimed;
	}
}

Capacity
pool_capacity(const Applicant *applicant, bool *admitted)
{
	PoolRef ref = pool_ref(applicant->scope, applicant->identity);
	Capacity capacity = pool_measure(pool_lock_defined(&ref));

	*admitted =
		capacity.admits > 0 ||
		session_to_resume(ref.part, ref.pool, applicant->branch, applicant->share);
	pool_unlock(&ref);
	return capacity;
}
