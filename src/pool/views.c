/*
 * views.c
 *	  The rows of pool_sessions, pool_holds and pool_placements.
 */
#include "postgres.h"

#include "core/store/timer.h"
#include "pool/records.h"

PG_FUNCTION_INFO_V1(morphreg_pool_sessions_rows);
PG_FUNCTION_INFO_V1(morphreg_pool_holds_rows);
PG_FUNCTION_INFO_V1(morphreg_pool_placements_rows);

static const char *const lifetime_names[] = {
	[LIFETIME_CONNECTION] = "connection",
	[LIFETIME_TRANSACTION] = "transaction",
	[LIFETIME_LEASE] = "lease",
};

static Row *
new_pool_row(Partition *part, const Pool *pool, List **rows)
{
	Row *row = new_row(rows);

	row_add_bytes(row, entry_copy_name(part, &pool->entry));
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

/* Likewise. */
static void
add_node_labels(Row *row, Partition *part, const WorkNode *node)
{
	Bytes run;
	Bytes name;

	split_pair(entry_copy_name(part, &node->entry), &run, &name);
	row_add_bytes(row, name);
	row_add_bytes(row, run);
	row_add_bytes(row, blob_copy(part->arena, node->branch));
}

static void
list_ticket(Partition *part, const PoolTicket *held, List **rows)
{
	const Ticket *ticket = &held->ticket;
	const Session *session = session_of(ticket);
	const Slot *slot = session->slot;
	Row *row = new_pool_row(part, session->pool, rows);

	if (session->maintenance)
		row_add_cstring(row, "maintenance");
	else
		row_add_cstring(row, slot ? "slot" : "overflow");
	row_add_optional_int(row, slot ? slot->number : 0, slot != NULL);
	row_add_int(row, (int64) session->handle.id);
	add_labels(row, part, held->labels);
	row_add_int(row, held->pid);
	row_add_cstring(row, ticket->state == TICKET_LIVE ? lifetime_names[ticket->lifetime]
													  : "guard");
	row_add_int(row, held->since);
	row_add_optional_int(row, ticket->lease.key, timer_is_armed(&ticket->lease));
}

static void
list_sessions(Partition *part, Entry *entry, List **rows)
{
	dlist_iter sessions;
	dlist_iter tickets;

	dlist_foreach (sessions, &((Pool *) entry)->sessions)
		dlist_foreach (tickets,
					   &dlist_container(Session, link, sessions.cur)->holders.tickets)
			list_ticket(part, record_of(PoolTicket, ticket.holders_link, tickets.cur),
						rows);
}

static void
list_holds(Partition *part, Entry *entry, List **rows)
{
	Pool *pool = (Pool *) entry;
	int64 position = 0;
	dlist_iter iter;

	dlist_foreach (iter, &pool->arrivals)
	{
		const Arrival *arrival = dlist_container(Arrival, link, iter.cur);
		Row *row = new_pool_row(part, pool, rows);

		row_add_cstring(row, "waiting");
		row_add_int(row, ++position);
		add_labels(row, part, arrival->labels);
		row_add_int(row, arrival->pid);
		row_add_int(row, arrival->since);
		row_add_null(row);
	}
	dlist_foreach (iter, &pool->nodes)
	{
		const WorkNode *node = dlist_container(WorkNode, pool_link, iter.cur);
		Row *row;

		if (node->standing != STANDING_HELD)
			continue;
		row = new_pool_row(part, pool, rows);
		row_add_cstring(row, "held");
		row_add_null(row);
		add_node_labels(row, part, node);
		row_add_null(row);
		row_add_int(row, node->since);
		row_add_bytes(row, hold_json(entry_copy_name(part, entry), &node->reading));
	}
}

static void
list_placement(Partition *part, Entry *entry, List **rows)
{
	const WorkNode *node = (WorkNode *) entry;
	Row *row;

	if (node->standing != STANDING_PLACED)
		return;
	row = new_pool_row(part, node->pool, rows);
	add_node_labels(row, part, node);
	row_add_int(row, node->since);
	row_add_int(row, node->placement.key);
}

Datum
morphreg_pool_sessions_rows(PG_FUNCTION_ARGS)
{
	return return_entries(fcinfo, &pool_store, KIND_BIT(KIND_POOL), list_sessions);
}

Datum
morphreg_pool_holds_rows(PG_FUNCTION_ARGS)
{
	return return_entries(fcinfo, &pool_store, KIND_BIT(KIND_POOL), list_holds);
}

Datum
morphreg_pool_placements_rows(PG_FUNCTION_ARGS)
{
	return return_entries(fcinfo, &pool_store, KIND_BIT(KIND_NODE), list_placement);
}
