/*
 * queue.c
 *	  Requests: waiting for room with a ticket in place of a connection.
 *
 * A request is a session that has not started.  Its memory and the right to a fence are
 * taken when it joins, so whoever frees room can start it at once, and cannot fail.
 * The request at the head is therefore always one that does not fit, and it stands in
 * the way of everybody behind it.
 *
 * Two things put the serving off: more of it than suits one hold of the lock, and an
 * edit of the table "pools", which cannot be read there.  Whoever is about to judge by
 * the queue calls queue_catch_up() first.
 */
#include "postgres.h"

#include "core/store/watch.h"
#include "core/ticket/ids.h"
#include "pool/records.h"

/* One hold of the lock fires the timer BATCH_SIZE times. */
#define STEPS_PER_RESUME 4

static Request *
request_of(const pairingheap_node *node)
{
	return record_of(Request, node.links, node);
}

static Ticket *
ticket_of(Request *request)
{
	return dlist_head_element(Ticket, set_link, &request->session.tickets.list);
}

static bool
goes_before(const Request *request, int64 priority, int64 arrival)
{
	return request->priority != priority ? request->priority > priority
										 : request->arrival < arrival;
}

static int
compare_turns(const pairingheap_node *a, const pairingheap_node *b, void *arg)
{
	return goes_before(request_of(a), request_of(b)->priority, request_of(b)->arrival)
			   ? 1
			   : -1;
}

static void
line_up(Queue *queue, Request *request, bool is_oversize)
{
	pairingheap turns = {compare_turns, NULL, queue->by_turn};

	request->is_oversize = is_oversize;
	if (is_oversize)
	{
		minheap_add(&queue->oversize, &request->node, request->session.weight);
		return;
	}

	/* Equals then form a chain, and serving the first sorts nothing. */
	if (queue->newest != NULL &&
		goes_before(request_of(queue->newest), request->priority, request->arrival))
		heap_add_below(queue->newest, &request->node.links);
	else
		pairingheap_add(&turns, &request->node.links);
	queue->by_turn = turns.ph_root;
	queue->newest = &request->node.links;
}

static void
step_out(Queue *queue, Request *request)
{
	pairingheap turns = {compare_turns, NULL, queue->by_turn};

	if (queue->newest == &request->node.links)
		queue->newest =
			queue->newest == queue->by_turn ? NULL : queue->newest->prev_or_parent;
	if (request->is_oversize)
		minheap_remove(&queue->oversize, &request->node);
	else
		pairingheap_remove(&turns, &request->node.links);
	queue->by_turn = turns.ph_root;
}

/* Is one ahead of a caller of pool_open that came at that point? */
bool
request_precedes(const Queue *queue, int64 arrival)
{
	return timer_is_armed(&queue->resume) ||
		   (queue->by_turn != NULL &&
			goes_before(request_of(queue->by_turn), 0, arrival));
}

/* For one that starts, or whose ticket has ended. */
void
request_leave(Partition *part, Ticket *ticket)
{
	Request *request = (Request *) session_of(ticket);
	Queue *queue = request->session.pool->queue;

	step_out(queue, request);
	queue->counters.waited += Max(part->now - ((PoolTicket *) ticket)->since, 0);
	ids_promise(-1);
	store_count(&pool_store, METRIC_WAITING, -1);
	if (--queue->nrequests > 0)
		return;
	queue->watched = false;
	timer_disarm(part, TIMER_RESUME, &queue->resume);
}

static bool
could_ever_fit(const Request *request)
{
	const Pool *pool = request->session.pool;
	const Limits *limits =
		is_claimants(&request->session) ? &pool->draft.limits : &pool->committed;

	return limits->overflow == UNLIMITED ||
		   request->session.weight <= limits->size + limits->overflow;
}

/* Waiters take their room themselves, so those ahead are only left a place. */
static bool
fits_now(const Request *request)
{
	Pool *pool = request->session.pool;
	Capacity capacity = pool_measure_as(pool, is_claimants(&request->session));
	int64 spare = (int64) capacity.room - capacity.promised - request->session.weight;
	dlist_iter iter;

	dlist_foreach (iter, &pool->queue->waiters)
		if (goes_before(request, 0, dlist_container(Waiter, link, iter.cur)->arrival) ||
			--spare < 0)
			break;
	return spare >= 0;
}

static void
start(Partition *part, Request *request)
{
	Ticket *ticket = ticket_of(request);

	session_start(part, &request->session, NULL, ids_next());
	request_leave(part, ticket);
	request->cutoff = leases_cutoff(part);
	ticket->queued = false;
	((PoolTicket *) ticket)->since = part->now;
	store_count(&pool_store, METRIC_OPENED, 1);
	request->session.pool->queue->counters.opened++;
	if (ticket->watched)
		wake_watchers(channel_of(ticket), AT_ONCE);
}

/* False if there was nothing to do. */
static bool
serve_step(Partition *part, Queue *queue)
{
	Request *request =
		queue->oversize.least ? request_of(&queue->oversize.least->links) : NULL;

	if (request == NULL || !could_ever_fit(request))
		request = queue->by_turn ? request_of(queue->by_turn) : NULL;
	if (request == NULL)
		return false;
	if (request->is_oversize || !could_ever_fit(request))
	{
		step_out(queue, request);
		line_up(queue, request, !request->is_oversize);
	}
	else if (fits_now(request))
		start(part, request);
	else
		return false;
	return true;
}

/* False if there may be more to do, which the partition's next user will. */
static bool
serve(Partition *part, Queue *queue, int nsteps)
{
	while (serve_step(part, queue))
		if (--nsteps == 0 && queue->nrequests > 0)
		{
			timer_arm(part, TIMER_RESUME, &queue->resume, AT_ONCE);
			return false;
		}
	return true;
}

/* The caller may be in another database. */
static bool
limits_may_be_stale(const Pool *pool)
{
	return !is_claimed(&pool->cached.claim) &&
		   cache_predates_edit(&pool_cache, &pool->cached);
}

/*
 * For a pool whose limits the caller has checked.  Starts the requests whose turn has
 * come.  False if there are more: unlock, and locking again will start them.
 */
bool
queue_catch_up(Partition *part, Pool *pool)
{
	AssertLocked(part);
	if (pool->queue->nrequests == 0 ||
		(!timer_is_armed(&pool->queue->resume) && serve(part, pool->queue, BATCH_SIZE)))
		return true;
	pool_notify_by(part, pool, AT_ONCE);
	return false;
}

/* Starts the requests whose turn has come, or wakes those who can. */
void
queue_serve(Partition *part, Pool *pool)
{
	if (limits_may_be_stale(pool))
		pool_notify_by(part, pool, AT_ONCE);
	else
		queue_catch_up(part, pool);
}

void
queue_resume(Partition *part, Timer *timer)
{
	Queue *queue = record_of(Queue, resume, timer);

	if (limits_may_be_stale(queue->pool) || serve(part, queue, STEPS_PER_RESUME))
		pool_notify(part, queue->pool);
}

static bool
end_if_queued(Partition *part, void *link, void *pool)
{
	Ticket *ticket = &record_of(PoolTicket, pool_link, link)->ticket;

	if (ticket->queued && !((Pool *) pool)->committed.defined &&
		!is_claimants(session_of(ticket)))
		ticket_end(part, ticket, TICKET_LOST);
	return true;
}

/* For a pinned pool that is no longer defined.  May pause. */
void
queue_clear(Partition *part, Pool *pool)
{
	if (pool->queue->nrequests > 0)
		walk_list(part, &pool->tickets, (Walker){end_if_queued, pool});
}

/* The holder is about to be told that it may start.  May throw. */
static void
report(Partition *part, Request *request)
{
	Ticket *ticket = ticket_of(request);

	if (!request->was_reported)
		ticket_renew(part, ticket, request->lease);
	request->was_reported = true;

	/* Every time, since the transaction of an earlier report may have rolled back. */
	lease_save(part, ticket, request->lease);
	leases_succeed(part, ticket, 0, request->cutoff);
}

/* Unlocks meanwhile.  May throw. */
static void
read_limits(Partition *part, const Pool *pool)
{
	Scope scope = pool->cached.entry.space;
	Bytes identity = entry_copy_name(part, &pool->cached.entry);
	PoolRef ref;

	partition_unlock(part);
	pool_ref_init(&ref, scope, identity);
	pool_lock(&ref);
	if (ref.pool != NULL)
		pool_tidy(part, ref.pool);
}

void
session_sight(Partition *part, Ticket *ticket, Sighting *sighting)
{
	Session *session = session_of(ticket);
	Queue *queue = session->pool->queue;

	/* To an editor of the table they never stop looking stale. */
	if (ticket->queued &&
		((limits_may_be_stale(session->pool) && !table_is_being_edited(&pools)) ||
		 !queue_catch_up(part, session->pool)))
	{
		read_limits(part, session->pool);
		sighting->status = STATUS_NONE;
		return;
	}

	sighting->status = ticket->queued ? STATUS_QUEUED : STATUS_HELD;
	sighting->fence = session->fence;
	if (ticket->queued && sighting->watches)
	{
		/* Nobody else may come to notice that a lease ahead has lapsed. */
		queue->watched = true;
		watch_channel(channel_of(queue), pool_first_lapse(part, session->pool));
	}
	if (session->kind == SESSION_REQUEST && !ticket->queued &&
		sighting->seen != STATUS_HELD)
		report(part, (Request *) session);
}

/* NULL if memory is full. */
static Request *
join(const PoolRef *ref, const Applicant *applicant, Grant *grant, int64 priority,
	 int32 weight)
{
	Partition *part = ref->base.part;
	Queue *queue = ref->pool->queue;
	Capacity capacity = pool_measure(ref->pool);
	bool must_wait =
		capacity.room - capacity.promised < weight ||
		(queue->by_turn != NULL && request_of(queue->by_turn)->priority >= priority);
	Request *request;

	if ((must_wait && !backlog_may_grow(part->arena, 0)) ||
		!grant_reserve(part, grant, NO_BYTES))
		return NULL;
	request =
		(Request *) session_alloc(part, ref->pool, SESSION_REQUEST, applicant->node);
	if (request == NULL)
	{
		grant_abandon(part, grant);
		return NULL;
	}
	request->session.weight = weight;
	request->priority = priority;
	request->arrival = ++queue->arrivals;
	grant->ticket->ticket.queued = true;
	pool_ticket_issue(part, grant->ticket, grant->request, &request->session);
	line_up(queue, request, false);
	queue->nrequests++;
	ids_promise(1);
	store_count(&pool_store, METRIC_WAITING, 1);
	return request;
}

/* Returns the fence, or 0 if the request is queued. */
int64
pool_enqueue(const Applicant *applicant, const TicketRequest *ticket, int64 priority,
			 int32 weight)
{
	Grant grant = {ticket};
	Request *request;
	PoolRef ref;
	int64 fence;

	pool_ref_init(&ref, applicant->scope, applicant->identity);
	for (;; pool_make_room(&ref))
	{
		ids_prepare();
		pool_lock_defined(&ref);
		request = join(&ref, applicant, &grant, priority, weight);
		if (request != NULL)
			break;
		pool_unlock(&ref);
	}
	queue_catch_up(ref.base.part, ref.pool);
	fence = request->session.fence;
	request->was_reported = fence != 0;
	pool_tidy(ref.base.part, ref.pool);
	grant_finish(ref.base.part, &grant);
	partition_unlock(ref.base.part);
	return fence;
}
