/*
 * ticket.c
 *	  Tickets that hold a record in shared memory.
 *
 * A ticket ends in two steps.  First it stops being live, and no call accepts it.
 * Then it goes, and its store passes on what it held.  The second step follows at
 * once, unless a transaction guards the ticket.
 */
#include "postgres.h"

#include "access/xact.h"

#include "core/store/timer.h"
#include "core/store/wait.h"
#include "core/ticket/lifetime.h"
#include "core/ticket/ticket.h"
#include "core/ticket/token.h"

/* A backend's number takes 18 bits. */
#define SERIALS_PER_BACKEND (UINT64CONST(1) << 46)

/* Backends count apart, and in sequence, so that each stays in its own cache lines. */
static uint64
new_ticket_id(void)
{
	uint64 serial = ++my_backend_slot()->ntickets % SERIALS_PER_BACKEND;

	return compat_my_backend() * SERIALS_PER_BACKEND + serial;
}

/* Reads the arguments "lease" and, right after it, "xact". */
TicketRequest
arg_ticket_request(FunctionCallInfo fcinfo, int lease_arg, Store *store, Scope scope)
{
	TicketRequest request = {.scope = scope, .lifetime = LIFETIME_CONNECTION};
	bool xact = arg_flag(fcinfo, lease_arg + 1, false);

	request.lease = arg_period(fcinfo, lease_arg, "lease", 0);
	if (request.lease > 0 && xact)
		reject_argument(
			"lease", "cannot be combined with \"xact\"",
			"A ticket ends with its lease or with its transaction: pass one.");
	if (request.lease > 0)
		request.lifetime = LIFETIME_LEASE;
	else if (xact)
		request.lifetime = LIFETIME_TRANSACTION;

	request.key.id = new_ticket_id();
	token_random(request.key.secret, TICKET_SECRET_BYTES);
	request.text = token_encode(store, &request.key);
	holdings_prepare();
	return request;
}

/* Any text will do: what is not a ticket reads as one that has ended. */
Bytes
arg_ticket(FunctionCallInfo fcinfo, int n)
{
	arg_require(fcinfo, n, "ticket");
	return arg_bytes(fcinfo, n);
}

/* Returns a live ticket with its partition locked, or NULL with nothing locked. */
Ticket *
ticket_lock(Store *store, Scope scope, Bytes text, Partition **part)
{
	TicketKey key;
	Ticket *ticket;

	if (!token_decode(store, text, &key))
		return NULL;
	ticket = (Ticket *) handle_lock(store, HANDLE_TICKET, key.id, part);
	if (ticket == NULL)
		return NULL;
	if (ticket->state == TICKET_LIVE && ticket->scope == scope &&
		secrets_equal(ticket->secret, key.secret, TICKET_SECRET_BYTES))
		return ticket;
	partition_unlock(*part);
	return NULL;
}

/* The caller has reserved the ticket with block_alloc(); from here core frees it. */
void
ticket_issue(Partition *part, Ticket *ticket, const TicketRequest *request,
			 Holders *holders)
{
	memcpy(ticket->secret, request->key.secret, TICKET_SECRET_BYTES);
	ticket->scope = request->scope;
	ticket->lifetime = request->lifetime;
	ticket->state = TICKET_LIVE;
	ticket->subxid = GetCurrentSubTransactionId();
	ticket->holders = holders;
	dlist_push_tail(&holders->tickets, &ticket->holders_link);
	holders->live++;
	handle_add(part, &ticket->handle, HANDLE_TICKET, request->key.id);
	holding_add(ticket);
	if (request->lifetime == LIFETIME_LEASE)
		ticket_renew(part, ticket, request->lease);
	store_count(store_of(part), METRIC_TICKETS, 1);
}

void
ticket_renew(Partition *part, Ticket *ticket, Duration lease)
{
	ticket->lifetime = LIFETIME_LEASE;
	timer_arm(part, TIMER_LEASE, &ticket->lease, part->now + lease);
}

static void
dispose(Partition *part, Ticket *ticket)
{
	handle_remove(part, &ticket->handle);
	dlist_delete(&ticket->holders_link);
	store_of(part)->ticket_gone(part, ticket);
	block_free(part->arena, ticket);
}

/* May free the ticket, and the record that it held. */
void
ticket_end(Partition *part, Ticket *ticket, TicketState state)
{
	Assert(ticket->state == TICKET_LIVE && state != TICKET_LIVE);
	ticket->state = state;
	ticket->holders->live--;
	timer_disarm(part, TIMER_LEASE, &ticket->lease);
	holding_remove(ticket);
	store_count(store_of(part), METRIC_TICKETS, -1);
	if (ticket->guards == 0)
		dispose(part, ticket);
}

void
ticket_lapse(Partition *part, Timer *lease)
{
	store_count(store_of(part), METRIC_LAPSED, 1);
	ticket_end(part, record_of(Ticket, lease, lease), TICKET_LOST);
}

void
ticket_add_guard(Ticket *ticket)
{
	if (ticket->guards++ == 0)
		ticket->holders->guarded++;
}

void
ticket_drop_guard(Partition *part, Ticket *ticket)
{
	wake_waiters(part, channel_of(ticket->holders));
	if (--ticket->guards > 0)
		return;
	ticket->holders->guarded--;
	if (ticket->state != TICKET_LIVE)
		dispose(part, ticket);
}

/* Hands a live ticket to another record.  Both partitions are locked. */
void
ticket_move(Partition *from, Partition *to, Ticket *ticket, Holders *holders)
{
	uint32 guarded = ticket->guards > 0;

	dlist_delete(&ticket->holders_link);
	ticket->holders->live--;
	ticket->holders->guarded -= guarded;
	ticket->holders = holders;
	dlist_push_tail(&holders->tickets, &ticket->holders_link);
	holders->live++;
	holders->guarded += guarded;

	if (timer_is_armed(&ticket->lease))
	{
		TimestampTz deadline = ticket->lease.key;

		timer_disarm(from, TIMER_LEASE, &ticket->lease);
		timer_arm(to, TIMER_LEASE, &ticket->lease, deadline);
	}
	handle_move(to, &ticket->handle);
}

/* Ends every live ticket. */
void
holders_evict(Partition *part, Holders *holders)
{
	dlist_node *node = holders->tickets.head.next;

	/* The last ticket may take the record along, so count instead of looking. */
	for (uint32 left = holders->live; left > 0;)
	{
		Ticket *ticket = dlist_container(Ticket, holders_link, node);

		node = node->next;
		if (ticket->state == TICKET_LIVE)
		{
			left--;
			ticket_end(part, ticket, TICKET_LOST);
		}
	}
}
