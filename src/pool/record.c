/*
 * record.c
 *	  A pool's record and its row in "pools": loading it, and letting it go.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_type.h"
#include "utils/fmgroids.h"
#include "utils/snapmgr.h"

#include "core/pg/txn.h"
#include "pool/records.h"

enum
{
	COLUMN_IDENTITY,
	COLUMN_POOL,
	COLUMN_OVERFLOW,
	NUM_COLUMNS
};

static const ColumnSpec columns[NUM_COLUMNS] = {
	{"identity", TEXTOID}, {"pool", INT8OID}, {"overflow", INT8OID}};

static const IndexSpec indexes[] = {{1, {COLUMN_IDENTITY}}};

TableSpec pools = {.name = "pools",
				   .columns = columns,
				   .ncolumns = lengthof(columns),
				   .indexes = indexes,
				   .nindexes = lengthof(indexes),
				   .writes = WRITE_BIT(CMD_INSERT) | WRITE_BIT(CMD_UPDATE) |
							 WRITE_BIT(CMD_DELETE),
				   .is_cached = true};

const Scheduler *pool_scheduler;

/* The pool that this backend is doing long work on. */
static Partition *pinned_in;
static Pool *pinned = NULL;

static bool
find_row(Table *table, Bytes identity, Snapshot snapshot)
{
	ScanKeyData key;

	ScanKeyInit(&key, 1, BTEqualStrategyNumber, F_TEXTEQ, bytes_to_datum(identity));
	own_table_scan(table, 0, snapshot, &key, 1);
	return own_table_next(table, ForwardScanDirection);
}

static int32
read_limit(Table *table, int column)
{
	int64 value = own_table_int(table, column, UNLIMITED);

	return (int32) Min(Max(value, UNLIMITED), MAX_POOL_SIZE);
}

Limits
read_definition(Table *table, Bytes identity, Snapshot snapshot)
{
	if (!find_row(table, identity, snapshot))
		return (Limits){0};
	return (Limits){.size = read_limit(table, COLUMN_POOL),
					.overflow = read_limit(table, COLUMN_OVERFLOW),
					.defined = true};
}

/* In the order of the table's index.  NULL stands for both ends. */
Bytes
next_defined_identity(Bytes after)
{
	Bytes identity = NO_BYTES;
	ScanKeyData key;
	Table table;

	own_table_open(&table, &pools, AccessShareLock);
	recheck_scope();
	if (after.data != NULL)
		ScanKeyInit(&key, 1, BTGreaterStrategyNumber, F_TEXT_GT, bytes_to_datum(after));
	own_table_scan(&table, 0, SnapshotSelf, &key, after.data != NULL);
	if (own_table_next(&table, ForwardScanDirection))
		identity = bytes_copy(own_table_bytes(&table, COLUMN_IDENTITY));
	own_table_close(&table);
	return identity;
}

/* Others will go by it, so it leaves out this transaction's edits. */
static void
read_committed_definition(CacheRef *base, Table *table)
{
	PoolRef *ref = (PoolRef *) base;

	if (!table_is_being_edited(&pools))
	{
		ref->in_row = read_definition(table, base->name.bytes, SnapshotSelf);
		return;
	}
	PushCopiedSnapshot(GetLatestSnapshot());
	GetActiveSnapshot()->curcid = FirstCommandId;
	ref->in_row = read_definition(table, base->name.bytes, GetActiveSnapshot());
	PopActiveSnapshot();
}

void
write_definition(Table *table, Bytes identity, Limits limits)
{
	bool written = false;
	Row row = {0};

	row_add_bytes(&row, identity);
	row_add_int(&row, limits.size);
	row_add_optional_int(&row, limits.overflow, limits.overflow != UNLIMITED);
	while (!written && find_row(table, identity, SnapshotSelf))
	{
		written = limits.defined ? own_table_update(table, &row)
								 : own_table_delete(table, true);
		CHECK_FOR_INTERRUPTS();
	}
	if (limits.defined && !written)
		own_table_insert(table, &row);

	/* The same statement may come to this row again. */
	CommandCounterIncrement();
}

static bool
is_in_use(Pool *pool)
{
	return !dlist_is_empty(&pool->tickets) || pool->pins > 0 ||
		   is_claimed(&pool->cached.claim) || pool->queue->nwaiters > 0 ||
		   pool->queue->npromises > 0 || !dlist_is_empty(&pool->queue->dependents);
}

static void
stop_being_evictable(Partition *part, Pool *pool)
{
	eviction_remove(part, &pool->disuse);
	part->evictable_blocks -= pool->evictable_blocks;
	pool->evictable_blocks = 0;
}

/* False if something still hangs on it. */
static bool
destroy_pool(Partition *part, Pool *pool)
{
	if (is_in_use(pool) || pool->nslots > 0 || pool->nbranches > 0)
		return false;
	stop_being_evictable(part, pool);
	timer_disarm(part, TIMER_RESUME, &pool->queue->resume);
	block_free(part->arena, pool->queue, pool->cached.entry.account);
	cache_destroy(part, &pool->cached);
	return true;
}

/* Ends every change to a pool.  Frees one that is neither defined nor in use. */
void
pool_tidy(Partition *part, Pool *pool)
{
	if (is_in_use(pool))
	{
		if (is_evictable(&pool->disuse))
			stop_being_evictable(part, pool);
	}
	else if (!is_evictable(&pool->disuse) &&
			 (pool->committed.defined || pool->committed.size == SIZE_UNREAD ||
			  !destroy_pool(part, pool)))
	{
		eviction_add(part, QUEUE_UNUSED_POOLS, &pool->cached.entry, &pool->disuse,
					 part->now);
		pool->evictable_blocks =
			2 + (pool->cached.entry.spill != 0) + pool->nslots + pool->nbranches;
		part->evictable_blocks += pool->evictable_blocks;
	}
}

/* Keeps the pool in memory while its partition is paused.  Tidy it afterwards. */
static void
pin(Partition *part, Pool *pool)
{
	Assert(pinned == NULL);
	pinned_in = part;
	pinned = pool;
	pool->pins++;
	stop_being_evictable(part, pool);
	txn_mark_used();
}

static void
unpin(void)
{
	pinned->pins--;
	pinned = NULL;
}

static void
unpin_after_error(void)
{
	Pool *pool = pinned;

	if (pool == NULL)
		return;
	partition_lock(pinned_in);
	unpin();
	pool_tidy(pinned_in, pool);
	partition_unlock(pinned_in);
}

static void
shed_slots(Partition *part, Pool *pool, int32 keep)
{
	int32 cursor = pool->highest;

	while (!slots_trim(part, pool, keep, &cursor))
		partition_pause(part);
}

/* Forgets idle slots, and which branch used which.  May pause. */
void
pool_forget_slots(Partition *part, Pool *pool)
{
	pin(part, pool);
	shed_slots(part, pool, 0);
	while (!branches_trim(part, pool, 0))
		partition_pause(part);
	unpin();
}

/* After a change of limits.  May pause. */
void
pool_apply_limits(Partition *part, Pool *pool)
{
	bool gone = !pool->committed.defined && !is_claimed(&pool->cached.claim);

	pool_notify(part, pool);
	pin(part, pool);
	if (gone)
	{
		pool_scheduler->dropped(part, pool, part->now);
		queue_clear(part, pool);
	}
	else
		shed_slots(part, pool, slots_to_keep(pool));
	unpin();
	if (gone)
		pool_forget_slots(part, pool);
}

/* Frees the pool, or as much of it as is not in use.  May pause. */
void
pool_let_go(Partition *part, Pool *pool)
{
	pool_forget_slots(part, pool);
	if (!destroy_pool(part, pool))
		pool_tidy(part, pool);
}

static void
refresh_pool(CacheRef *base)
{
	Pool *pool = (Pool *) base->record;
	Limits limits = ((PoolRef *) base)->in_row;

	/* No snapshot sees past this transaction's TRUNCATE. */
	if (limits_equal(&limits, &pool->committed) ||
		(!limits.defined && table_is_being_edited(&pools)))
		return;
	pool->committed = limits;
	pool_apply_limits(base->part, pool);
}

const Cache pool_cache = {&pool_store, &pools, read_committed_definition, refresh_pool};

/* With nothing locked.  Sessions that have survived a restart may be missing. */
void
pool_ref_init_without_leases(PoolRef *ref, Scope scope, Bytes identity)
{
	cache_ref_init(&ref->base, &pool_cache, make_name(KIND_POOL, scope, identity));
	if (unlikely(table_is_being_edited(&pools)))
		pool_adopt_edit(ref);
}

/* With nothing locked.  Sessions that have survived a restart count from here on. */
void
pool_ref_init(PoolRef *ref, Scope scope, Bytes identity)
{
	leases_load(&pool_leases, &(LeaseName){scope, identity});
	pool_ref_init_without_leases(ref, scope, identity);
}

/* Finishes a new record, or destroys it if memory is full. */
static Pool *
set_up_pool(Partition *part, Pool *pool)
{
	Queue *queue = pool ? block_alloc(part->arena) : NULL;

	if (queue == NULL)
	{
		if (pool != NULL)
			entry_destroy(part, &pool->cached.entry);
		return NULL;
	}
	pool->queue = queue;
	queue->pool = pool;
	dlist_init(&queue->waiters);
	dlist_init(&queue->promises);
	dlist_init(&queue->dependents);
	dlist_init(&pool->tickets);
	dlist_init(&pool->branches);
	return pool;
}

/* For a locked identity with no record.  False if memory is full. */
bool
pool_create(PoolRef *ref)
{
	ref->pool = set_up_pool(ref->base.part, cache_create(&ref->base, sizeof(Pool)));
	if (ref->pool != NULL)
		ref->pool->committed = ref->in_row;
	return ref->pool != NULL;
}

/* NULL if memory is full.  The next call that names the pool reads its limits. */
Pool *
pool_find_or_create_unread(Partition *part, Scope scope, Bytes identity)
{
	HashedName name = make_name(KIND_POOL, scope, identity);
	Pool *pool = entry_find(part, &name);

	if (pool == NULL &&
		(pool = set_up_pool(part, entry_create(part, &name, sizeof(Pool)))) != NULL)
		cache_mark_unread(&pool_cache, &pool->cached);
	return pool;
}

/*
 * Locks the identity's partition, loading its definition if need be, and says whether
 * this transaction sees it defined.
 */
bool
pool_lock(PoolRef *ref)
{
	while ((ref->pool = cache_lock(&ref->base)) == NULL ||
		   !queue_catch_up(ref->base.part, ref->pool))
	{
		if (ref->pool != NULL)
		{
			pool_unlock(ref);
			continue;
		}
		if (!ref->in_row.defined || pool_create(ref))
			return ref->in_row.defined;
		partition_unlock(ref->base.part);
		pool_make_room(ref);
	}
	return visible_limits(ref->pool)->defined;
}

Pool *
pool_lock_defined(PoolRef *ref)
{
	if (pool_lock(ref))
		return ref->pool;
	pool_unlock(ref);
	ereport(ERROR, (errcode(ERRCODE_UNDEFINED_OBJECT),
					errmsg("no pool is defined for identity \"%s\"",
						   bytes_to_cstring(ref->base.name.bytes)),
					errhint("Define it with morphreg.pool_define(), and commit.")));
}

void
pool_unlock(PoolRef *ref)
{
	if (ref->pool != NULL)
		pool_tidy(ref->base.part, ref->pool);
	partition_unlock(ref->base.part);
}

/* With nothing locked.  False if there was nothing to evict. */
bool
pool_evict_unused(const HashedName *spared)
{
	Eviction eviction = {.store = &pool_store,
						 .queue = QUEUE_UNUSED_POOLS,
						 .node_offset = offsetof(Pool, disuse),
						 .victims = VICTIMS_ANY,
						 .spared = spared};
	Partition *part;
	Pool *unused;

	if (pool_scheduler->evict())
		return true;
	unused = eviction_lock_victim(&eviction, &part);
	if (unused == NULL)
		return false;
	pool_let_go(part, unused);
	partition_unlock(part);
	return true;
}

/* With nothing locked.  Returns if it is worth trying again. */
void
pool_make_room(const PoolRef *ref)
{
	CHECK_FOR_INTERRUPTS();
	if (!store_sweep(&pool_store) && !pool_evict_unused(&ref->base.name))
		report_memory_full(&pool_store);
}

void
pool_record_init(void)
{
	own_table_register(&pools);
	txn_listen((TxnListener){.unwind = unpin_after_error});
}
