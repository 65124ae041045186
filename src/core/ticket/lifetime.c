/*
 * lifetime.c
 *	  The tickets and guards that end with this backend's transaction or connection.
 *
 * The lists of tickets are in shared memory because any connection may give a ticket
 * back: it then leaves the list, and the taker's memory does not grow.
 */
#include "postgres.h"

#include "storage/ipc.h"
#include "utils/memutils.h"

#include "core/pg/txn.h"
#include "core/ticket/lifetime.h"

/* A ticket that this transaction guards, named by its id. */
typedef struct Guard
{
	HashedName name;
	slist_node link;
	Store *store;
	uint64 ticket_id;
} Guard;

static NameMap *guard_map = NULL;
static slist_head guards = SLIST_STATIC_INIT(guards);

/* Has this backend ever taken a ticket? */
static bool is_taker = false;

static void
end_session_at_exit(int code, Datum arg)
{
	holdings_end_session();
}

void
holdings_prepare(void)
{
	/* Not before_shmem_exit(): that would run ahead of the transaction's abort. */
	if (!is_taker)
		on_shmem_exit(end_session_at_exit, 0);
	is_taker = true;
	txn_mark_used();
}

static void
push_ticket(Ticket *ticket, dlist_head *list)
{
	BackendSlot *me = my_backend_slot();

	SpinLockAcquire(&me->mutex);
	ticket->backend = compat_my_backend();
	dlist_push_tail(list, &ticket->backend_link);
	SpinLockRelease(&me->mutex);
}

void
holding_add(Ticket *ticket)
{
	push_ticket(ticket, &my_backend_slot()->fresh_tickets);
}

/* From any backend, with the ticket's partition locked. */
void
holding_remove(Ticket *ticket)
{
	BackendSlot *taker;

	if (ticket->backend < 0)
		return;
	taker = backend_slot(ticket->backend);
	SpinLockAcquire(&taker->mutex);
	dlist_delete(&ticket->backend_link);
	ticket->backend = -1;
	SpinLockRelease(&taker->mutex);
}

/*
 * Takes the newest ticket off one of this backend's lists, if it was taken in this
 * subtransaction or a later one, and returns it with its partition locked.
 */
static Ticket *
pop_ticket(dlist_head *list, SubTransactionId since, Partition **part)
{
	BackendSlot *me = my_backend_slot();

	for (;;)
	{
		Ticket *ticket = NULL;
		Store *store = NULL;
		uint64 id = 0;

		SpinLockAcquire(&me->mutex);
		if (!dlist_is_empty(list))
			ticket = dlist_tail_element(Ticket, backend_link, list);
		if (ticket != NULL && ticket->subxid >= since)
		{
			store = stores[ticket->handle.store];
			id = ticket->handle.id;
		}
		SpinLockRelease(&me->mutex);
		if (store == NULL)
			return NULL;

		/* It may end before we have its lock; then it has left the list. */
		ticket = (Ticket *) handle_lock(store, HANDLE_TICKET, id, part);
		if (ticket == NULL)
			continue;
		if (ticket->state == TICKET_LIVE)
		{
			holding_remove(ticket);
			return ticket;
		}
		partition_unlock(*part);
	}
}

static HashedName
guard_name(const Ticket *ticket)
{
	return make_name(0, 0, bytes_of(&ticket->handle.id, sizeof(uint64)));
}

/* False if the ticket has ended. */
bool
guard_ticket(Store *store, Scope scope, Bytes text)
{
	Partition *part;
	Ticket *ticket = ticket_lock(store, scope, text, &part);
	HashedName name;

	if (ticket == NULL)
		return false;
	name = guard_name(ticket);
	if (name_map_find(guard_map, &name) == NULL)
	{
		Guard *guard = named_alloc(TopTransactionContext, sizeof(Guard), &name);

		txn_mark_used();
		name_map_add(&guard_map, TopMemoryContext, &guard->name);
		guard->store = store;
		guard->ticket_id = ticket->handle.id;
		slist_push_head(&guards, &guard->link);
		ticket_add_guard(ticket);
	}
	partition_unlock(part);
	return true;
}

bool
guarded_by_others(Holders *holders)
{
	dlist_iter iter;

	if (holders->guarded == 0)
		return false;
	dlist_foreach (iter, &holders->tickets)
	{
		Ticket *ticket = dlist_container(Ticket, holders_link, iter.cur);
		HashedName name = guard_name(ticket);

		if (ticket->guards > (name_map_find(guard_map, &name) ? 1 : 0))
			return true;
	}
	return false;
}

static void
drop_guards(void)
{
	while (!slist_is_empty(&guards))
	{
		Guard *guard = slist_container(Guard, link, slist_pop_head_node(&guards));
		Partition *part;
		Handle *handle =
			handle_lock(guard->store, HANDLE_TICKET, guard->ticket_id, &part);

		/* A guarded ticket cannot have gone. */
		ticket_drop_guard(part, (Ticket *) handle);
		partition_unlock(part);
		name_map_remove(&guard_map, &guard->name);
	}
}

bool
holdings_depend_on_commit(void)
{
	BackendSlot *me = my_backend_slot();
	bool taken;

	SpinLockAcquire(&me->mutex);
	taken = !dlist_is_empty(&me->fresh_tickets);
	SpinLockRelease(&me->mutex);
	return taken || !slist_is_empty(&guards);
}

void
holdings_commit(void)
{
	BackendSlot *me = my_backend_slot();
	Partition *part;
	Ticket *ticket;

	drop_guards();
	while (is_taker && (ticket = pop_ticket(&me->fresh_tickets, 0, &part)) != NULL)
	{
		if (ticket->lifetime == LIFETIME_TRANSACTION)
			ticket_end(part, ticket, TICKET_RETURNED);
		else if (ticket->lifetime == LIFETIME_CONNECTION)
			push_ticket(ticket, &me->held_tickets);
		partition_unlock(part);
	}
}

/* Guards outlast their savepoint: writes after it may still rely on them. */
void
holdings_roll_back(SubTransactionId aborted)
{
	BackendSlot *me = my_backend_slot();
	Partition *part;
	Ticket *ticket;

	if (aborted == TopSubTransactionId)
		drop_guards();
	while (is_taker &&
		   (ticket = pop_ticket(&me->fresh_tickets, aborted, &part)) != NULL)
	{
		ticket_end(part, ticket, TICKET_LOST);
		partition_unlock(part);
	}
}

/* At exit and at DISCARD ALL.  A ticket that was since renewed lives on. */
void
holdings_end_session(void)
{
	Partition *part;
	Ticket *ticket;

	while (is_taker &&
		   (ticket = pop_ticket(&my_backend_slot()->held_tickets, 0, &part)) != NULL)
	{
		if (ticket->lifetime == LIFETIME_CONNECTION)
			ticket_end(part, ticket, TICKET_LOST);
		partition_unlock(part);
	}
}
