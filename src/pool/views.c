/*
 * views.c
 *	  The rows of pool_sessions, and the waiters in pool_holds.
 */
#include "postgres.h"

#include "pool/views.h"

PG_FUNCTION_INFO_V1(morphreg_pool_sessions_rows);

static const char *const lifetime_names[] = {
	[LIFETIME_CONNECTION] = "connection",
	[LIFETIME_TRANSACTION] = "transaction",
	[LIFETIME_LEASE] = "lease",
};

Row *
new_pool_row(Partition *part, const Pool *pool, Listing *listing)
{
	Row *row = listing_row(listing);

	row_add_bytes(row, entry_copy_name(part, &pool->cached.entry));
	return row;
}

/* Adds node, run and branch. */
static void
add_labels(Row *row, Partition *part, Blob packed)
{
	Bytes labels[NUM_LABELS];

	bytes_unpack(blob_copy(part->arena, packed), labels, NUM_LABELS);
	for (int i = 0; i < NUM_LABELS; i++)
		row_add_bytes(row, labels[i]);
}

static bool
list_ticket(Partition *part, void *link, void *listing)
{
	const PoolTicket *taken = record_of(PoolTicket, pool_link, link);
	const Ticket *ticket = &taken->ticket;
	const Session *session = session_of(ticket);
	const Slot *slot = session->slot;
	Row *row = new_pool_row(part, session->pool, listing);

	if (session->maintenance)
		row_add_cstring(row, "maintenance");
	else
		row_add_cstring(row, slot ? "slot" : "overflow");
	row_add_optional_int(row, slot ? slot->number : 0, slot != NULL);
	row_add_int(row, (int64) session->handle.id);
	add_labels(row, part, taken->labels);
	row_add_int(row, taken->pid);
	row_add_cstring(row, ticket->state == TICKET_LIVE ? lifetime_names[ticket->lifetime]
													  : "guard");
	row_add_int(row, taken->since);
	row_add_optional_int(row, ticket->lease.key, timer_is_armed(&ticket->lease));
	return true;
}

static bool
list_tickets(Partition *part, void *pool, void *listing)
{
	walk_list(part, &((Pool *) pool)->tickets, listing_walker(listing, list_ticket));
	return true;
}

Datum
morphreg_pool_sessions_rows(PG_FUNCTION_ARGS)
{
	return list_entries(fcinfo, &pool_store, KIND_POOL, list_tickets);
}

/* In one go, so that the positions are right.  Each waiter is a connection. */
bool
list_waiters(Partition *part, void *pool, void *listing)
{
	int64 position = 0;
	dlist_iter iter;

	dlist_foreach (iter, &((Pool *) pool)->waiters)
	{
		const Waiter *waiter = dlist_container(Waiter, link, iter.cur);
		Row *row = new_pool_row(part, pool, listing);

		row_add_cstring(row, "waiting");
		row_add_int(row, ++position);
		add_labels(row, part, waiter->labels);
		row_add_int(row, waiter->pid);
		row_add_int(row, waiter->since);
		row_add_null(row);
	}
	return true;
}
