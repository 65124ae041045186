/*
 * session.c
 *	  Sessions and their tickets, and how they end.
 */
#include "postgres.h"

#include "common/hashfn.h"

#include "core/ticket/ids.h"
#include "pool/records.h"

/* NULL, which takes no memory, if the applicant gave none. */
Bytes
applicant_labels(const Applicant *applicant)
{
	Bytes labels[NUM_LABELS] = {[LABEL_NODE] = applicant->node,
								[LABEL_RUN] = applicant->run,
								[LABEL_BRANCH] = applicant->branch};

	if (!applicant->node.data && !applicant->run.data && !applicant->branch.data)
		return NO_BYTES;
	return bytes_pack(labels, NUM_LABELS);
}

/* What opening a session with a new slot takes. */
int64
session_blocks(const Applicant *applicant)
{
	size_t labels = NUM_LABELS * sizeof(uint32) + applicant->node.len +
					applicant->run.len + applicant->branch.len;

	return 1 + value_blocks(pool_store.arena, labels) +
		   entry_blocks(&pool_store, sizeof(Session), applicant->branch.len) + 1;
}

/* NULL if memory is full.  Either issue it or pool_ticket_free() it. */
PoolTicket *
pool_ticket_alloc(Partition *part, Bytes labels)
{
	PoolTicket *ticket = block_alloc(part->arena);

	if (ticket == NULL)
		return NULL;
	if (!blob_store(part->arena, &ticket->labels, labels))
	{
		block_free(part->arena, ticket, my_account);
		return NULL;
	}
	ticket->since = part->now;
	ticket->pid = MyProcPid;
	return ticket;
}

void
pool_ticket_free(Partition *part, PoolTicket *ticket)
{
	blob_free(part->arena, &ticket->labels);
	block_free(part->arena, ticket, my_account);
}

HashedName
shared_session_name(const Pool *pool, Bytes branch)
{
	return make_name(KIND_SHARED_SESSION, (uintptr_t) pool, branch);
}

/* The session that a caller with this branch would join, if any. */
Session *
session_to_resume(Partition *part, Pool *pool, Bytes branch, bool share)
{
	HashedName name;
	Session *session;

	if (!share || branch.data == NULL || pool_measure(pool).closed)
		return NULL;
	name = shared_session_name(pool, branch);
	session = entry_find(part, &name);

	/* One that only a guard keeps goes to nobody else. */
	return session != NULL && session->tickets.live > 0 ? session : NULL;
}

/*
 * Draws the fence.  NULL if memory is full.  Either session_start() it, or destroy
 * its entry.
 */
Session *
session_alloc(Partition *part, Pool *pool, Bytes shared_branch)
{
	int64 fence = ids_next();
	HashedName name = {.space = (uintptr_t) pool,
					   .hash = murmurhash32((uint32) fence),
					   .bytes = bytes_of("", 0),
					   .kind = KIND_SESSION};
	Session *session;

	if (shared_branch.data != NULL)
	{
		name = shared_session_name(pool, shared_branch);
		session = entry_find(part, &name);
		if (session != NULL)
			entry_hide(part, &session->entry, KIND_SESSION, (int64) session->handle.id);
	}
	session = entry_create(part, &name, sizeof(Session));
	if (session == NULL)
		return NULL;
	session->pool = pool;
	session->handle.id = fence;
	dlist_init(&session->tickets.list);
	return session;
}

/* The caller issues its first ticket next. */
void
session_start(Partition *part, Session *session, Slot *slot, bool maintenance)
{
	Pool *pool = session->pool;

	session->slot = slot;
	session->maintenance = maintenance;
	pool->noverflow += slot == NULL;
	pool->nmaintaining += maintenance;
	if (claimed_by_me(&pool->cached.claim))
	{
		session->opened_under = pool->cached.claim;
		pool->nclaimants++;
	}
	handle_add(part, &session->handle, HANDLE_RECORD, session->handle.id);
	store_count(&pool_store, METRIC_ENTRIES, 1);
}

void
session_lease_moved(Partition *part, Ticket *ticket)
{
	pool_notify_by(part, session_of(ticket)->pool, ticket->lease.key);
}

void
session_ticket_gone(Partition *part, Ticket *ticket)
{
	Session *session = session_of(ticket);
	Pool *pool = session->pool;
	Slot *slot = session->slot;

	blob_free(part->arena, &((PoolTicket *) ticket)->labels);
	walked_list_delete(part, &((PoolTicket *) ticket)->pool_link);
	if (!dlist_is_empty(&session->tickets.list))
		return;

	if (slot != NULL)
	{
		/* A holder that vanished may have left it dirty. */
		slot->warm = ticket->state == TICKET_RETURNED;
		if (session->maintenance && slot->warm)
			slot->maintained_at = part->now;
		slot_return(part, pool, slot);
	}
	pool->noverflow -= slot == NULL;
	pool->nmaintaining -= session->maintenance;
	if (is_claimed(&pool->cached.claim) &&
		claims_equal(&session->opened_under, &pool->cached.claim))
		pool->nclaimants--;
	handle_remove(part, &session->handle);
	entry_destroy(part, &session->entry);
	store_count(&pool_store, METRIC_ENTRIES, -1);

	pool_notify(part, pool);
	pool_tidy(part, pool);
}

bool
pool_close(Scope scope, Bytes text)
{
	Partition *part;
	Ticket *ticket = ticket_lock(&pool_store, scope, text, &part);
	Bytes labels[NUM_LABELS];
	Applicant holder = {.scope = scope};

	if (ticket == NULL)
		return false;
	bytes_unpack(blob_copy(part->arena, ((PoolTicket *) ticket)->labels), labels,
				 NUM_LABELS);
	holder.node = labels[LABEL_NODE];
	holder.run = labels[LABEL_RUN];

	if (is_scheduled(&holder))
		pool_scheduler->closing(part, &holder);
	ticket_end(part, ticket, TICKET_RETURNED);
	partition_unlock(part);
	if (is_scheduled(&holder))
		pool_scheduler->after_close(part, &holder);
	return true;
}

bool
pool_evict(Scope scope, Bytes identity, int64 fence)
{
	Handle *handle;
	Session *session;
	PoolRef ref;

	pool_ref_init(&ref, scope, identity);
	pool_lock_defined(&ref);
	handle = handle_find(ref.base.part, HANDLE_RECORD, fence);
	session = handle ? record_of(Session, handle, handle) : NULL;
	if (session == NULL || session->pool != ref.pool || session->tickets.live == 0)
	{
		pool_unlock(&ref);
		return false;
	}
	tickets_revoke(ref.base.part, &session->tickets);
	partition_unlock(ref.base.part);
	return true;
}

bool
pool_has_live_ticket(Pool *pool)
{
	dlist_iter iter;

	dlist_foreach (iter, &pool->tickets)
		if (dlist_container(PoolTicket, pool_link, iter.cur)->ticket.state ==
			TICKET_LIVE)
			return true;
	return false;
}
