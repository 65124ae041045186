/*
 * pool.c
 *	  A pool's record: loading it, measuring its room, and letting it go.
 */
#include "postgres.h"

#include "core/pg/settings.h"
#include "core/pg/table_shape.h"
#include "core/store/timer.h"
#include "core/store/wait.h"
#include "pool/records.h"
#include "primitives.h"

#define BY_DISUSE 0

StaticAssertDecl(sizeof(Pool) <= POOL_BLOCK_SIZE && sizeof(WorkNode) <= POOL_BLOCK_SIZE,
				 "every record must fit in a block");

double pool_poll;
double pool_surface_every;
static double pool_node_ttl;

PoolRef
pool_ref(Scope scope, Bytes identity)
{
	PoolRef ref = {.name = make_name(KIND_POOL, scope, identity)};

	ref.part = partition_for(&pool_store, &ref.name);
	return ref;
}

static Pool *
create_pool(const PoolRef *ref, Limits limits)
{
	Pool *pool = entry_create(ref->part, &ref->name, sizeof(Pool));

	if (pool == NULL)
		return NULL;
	pool->committed = limits;
	dlist_init(&pool->sessions);
	dlist_init(&pool->nodes);
	dlist_init(&pool->arrivals);
	dlist_init(&pool->branches);
	return pool;
}

/*
 * Locks the identity's partition, loading its definition if need be, and says whether
 * this transaction sees it defined.  That it is not defined is never cached, because
 * a restore fills the table behind our back.
 */
bool
pool_lock(PoolRef *ref, bool even_if_undefined)
{
	Limits limits = {0};
	uint32 removals = 0;
	bool probed = false;

	while ((ref->pool = entry_find(partition_lock(ref->part), &ref->name)) == NULL)
	{
		if (!probed || removals != entry_removals(ref->part, &ref->name))
		{
			removals = entry_removals(ref->part, &ref->name);
			partition_unlock(ref->part);
			limits = read_definition(ref->name.bytes);
			probed = true;
			continue;
		}
		if (!limits.defined && !even_if_undefined)
			return false;
		ref->pool = create_pool(ref, limits);
		if (ref->pool != NULL)
			break;
		partition_unlock(ref->part);
		pool_make_room(ref);
	}
	return visible_limits(ref->pool)->defined;
}

Pool *
pool_lock_defined(PoolRef *ref)
{
	if (pool_lock(ref, false))
		return ref->pool;
	pool_unlock(ref);
	ereport(ERROR, (errcode(ERRCODE_UNDEFINED_OBJECT),
					errmsg("no pool is defined for identity \"%s\"",
						   bytes_to_cstring(ref->name.bytes)),
					errhint("Define it with morphreg.pool_define(), and commit.")));
}

void
pool_unlock(PoolRef *ref)
{
	if (ref->pool != NULL)
		pool_tidy(ref->part, ref->pool);
	partition_unlock(ref->part);
}

/* The one place where room is counted, for reads and opens alike. */
Capacity
pool_measure_as(const Pool *pool, bool claimant)
{
	const Limits *limits = claimant ? &pool->draft : &pool->committed;
	int32 busy = pool->nslots - pool->nidle;
	Capacity capacity = {.in_use = busy - pool->nmaintaining,
						 .placements = pool->nplacements,
						 .waiting = pool->narrivals};

	/* During an uncommitted resize, one side's surplus is kept for the other. */
	int32 slots = Max(busy, Min(pool->nslots, limits->size));

	capacity.reading = (Reading){.size = limits->size,
								 .slots = slots,
								 .idle = slots - busy,
								 .maintaining = pool->nmaintaining,
								 .overflow = limits->overflow,
								 .overflow_in_use = pool->noverflow};

	capacity.closed = !claimant && is_claimed(&pool->claim) && pool->draft.dropped;
	if (capacity.closed)
		capacity.room = 0;
	else if (limits->overflow == UNLIMITED)
		capacity.room = PG_INT32_MAX;
	else
		capacity.room =
			Max(limits->size + limits->overflow - busy - pool->noverflow, 0);
	capacity.admits = Max(capacity.room - capacity.placements - capacity.waiting, 0);
	return capacity;
}

Capacity
pool_measure(const Pool *pool)
{
	return pool_measure_as(pool, claimed_by_me(&pool->claim));
}

static int32
placements_before(const WorkNode *node)
{
	int32 count = 0;
	dlist_iter iter;

	dlist_foreach (iter, &node->pool->nodes)
	{
		if (iter.cur == &node->pool_link)
			break;
		count +=
			dlist_container(WorkNode, pool_link, iter.cur)->standing == STANDING_PLACED;
	}
	return count;
}

/*
 * A transaction that has enlarged a pool may have taken or promised the room kept for a
 * placement.  The placements that would fit if it rolled back are still honoured, out
 * of the new room if need be.  Later ones have to wait for its commit.
 */
Capacity
pool_measure_for_placed(const WorkNode *node)
{
	const Pool *pool = node->pool;
	Capacity capacity = pool_measure(pool);
	int32 staying = pool->nslots - pool->nidle + pool->noverflow - pool->nclaimants;

	if (!claimed_by_other(&pool->claim) || capacity.closed ||
		pool->committed.overflow == UNLIMITED)
		return capacity;
	if (staying + placements_before(node) >=
		pool->committed.size + pool->committed.overflow)
		capacity.room = 0;
	else if (capacity.room == 0)
		capacity = pool_measure_as(pool, true);
	return capacity;
}

int32
slots_to_keep(const Pool *pool)
{
	return Max(pool->committed.size, is_claimed(&pool->claim) ? pool->draft.size : 0);
}

/*
 * Call it when room may have come free.  Only the first waiter wakes, and wakes the
 * next as it leaves; everyone is for changes that can let a later one through.
 */
void
pool_notify(Partition *part, Pool *pool, bool everyone)
{
	if (pool->narrivals == 0 && pool->nholds == 0)
		return;

	/* Under a claim, others' view of the room is not ours. */
	everyone |= is_claimed(&pool->claim);
	if (!everyone && pool_measure(pool).room == 0)
		return;

	if (pool->narrivals > 0 && (everyone || pool->nplacements > 0))
		wake_waiters(part, ANY_CHANNEL);
	else if (pool->narrivals > 0)
		wake_waiters(part,
					 channel_of(dlist_head_element(Arrival, link, &pool->arrivals)));
	if (pool->nholds > 0)
		wake_watchers(&pool_store);
}

/* Ends the placements and holds that were last asked for no later than this. */
void
pool_forget_nodes(Partition *part, Pool *pool, TimestampTz until)
{
	dlist_mutable_iter iter;

	dlist_foreach_modify (iter, &pool->nodes)
	{
		WorkNode *node = dlist_container(WorkNode, pool_link, iter.cur);

		if (node->read_at <= until)
			node_end_wait(part, node);
	}
}

/* Forgets idle slots, and which branch used which. */
void
pool_forget_slots(Partition *part, Pool *pool)
{
	slots_trim(part, pool, 0);
	branches_trim(part, pool, 0);
}

static bool
is_in_use(Pool *pool)
{
	return pool->pinned || is_claimed(&pool->claim) || pool->narrivals > 0 ||
		   !dlist_is_empty(&pool->sessions) || !dlist_is_empty(&pool->nodes);
}

static void
destroy_pool(Partition *part, Pool *pool)
{
	pool_forget_slots(part, pool);
	queue_remove(&pool->disuse);
	entry_destroy(part, &pool->entry);
}

/* Ends every change to a pool.  Frees one that is neither defined nor in use. */
void
pool_tidy(Partition *part, Pool *pool)
{
	if (is_in_use(pool))
		queue_remove(&pool->disuse);
	else if (!pool->committed.defined)
		destroy_pool(part, pool);
	else if (!is_queued(&pool->disuse))
		queue_push(part, BY_DISUSE, &pool->disuse, part->now);
}

/* With nothing locked.  Returns if it is worth trying again. */
void
pool_make_room(const PoolRef *ref)
{
	Partition *part;
	Pool *unused;

	CHECK_FOR_INTERRUPTS();
	if (store_sweep(&pool_store))
		return;
	unused = queue_lock_victim(&pool_store, BY_DISUSE, offsetof(Pool, disuse),
							   &ref->name, &part);
	if (unused == NULL)
		report_memory_full(&pool_store);
	destroy_pool(part, unused);
	partition_unlock(part);
}

static void
purge_record(Partition *part, Entry *entry, void *arg)
{
	Purge *purge = arg;
	Pool *pool = (Pool *) entry;

	if (entry->kind == KIND_NODE)
	{
		node_destroy(part, (WorkNode *) entry);
		purge->removed++;
		return;
	}

	pool->pinned = true;
	purge->removed += sessions_evict(part, pool);
	for (; !dlist_is_empty(&pool->nodes); purge->removed++)
		node_destroy(part, dlist_head_element(WorkNode, pool_link, &pool->nodes));
	pool->pinned = false;

	/* A waiter or a guard may keep the record a little longer. */
	if (purge->dropped)
		pool->committed.defined = false;
	if (is_in_use(pool))
		pool_forget_slots(part, pool);
	else
		destroy_pool(part, pool);
}

Store pool_store = {
	.name = "pool",
	.label = "pools",
	.budget_setting = "morphreg.pool_memory",
	.default_budget_kb = 8 * 1024,
	.block_size = POOL_BLOCK_SIZE,
	.wait_event_name = "MorphregPool",
	.metric_names = {[METRIC_ENTRIES] = "entries",
					 [METRIC_TICKETS] = "tickets",
					 [METRIC_LAPSED] = "lapsed",
					 [METRIC_WAITING] = "waiting",
					 [METRIC_OPENED] = "opened",
					 [METRIC_EXHAUSTED] = "exhausted"},
	.ticket_tag = 'p',
	.ticket_bytes = sizeof(TicketKey),
	.max_age_ms = &pool_node_ttl,
	.purge_kinds = KIND_BIT(KIND_POOL) | KIND_BIT(KIND_NODE),
	.purge = purge_record,
	.timer_fired = node_timer_fired,
	.ticket_gone = session_ticket_gone,
};

void
pool_init(void)
{
	store_register(&pool_store);
	own_table_register(&pools);
	define_time_setting("morphreg.pool_poll",
						"Longest that a scheduler is told to sleep.", &pool_poll,
						MS_PER_MINUTE);
	define_time_setting("morphreg.pool_surface_every",
						"How often a held node is surfaced again.", &pool_surface_every,
						15 * MS_PER_MINUTE);
	define_time_setting("morphreg.pool_node_ttl",
						"How long a node that nobody asks about is remembered.",
						&pool_node_ttl, 24 * MS_PER_HOUR);
}
