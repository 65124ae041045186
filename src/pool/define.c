/*
 * define.c
 *	  Defining and dropping pools: the table "pools", and its cache in memory.
 *
 * A transaction claims the pool's record before it writes the row, and keeps its own
 * limits there as a draft until it ends.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_type.h"
#include "utils/fmgroids.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "core/pg/table.h"
#include "core/pg/txn.h"
#include "pool/records.h"

#define POOL_DEFINITIONS "pool definitions"

enum
{
	COLUMN_IDENTITY,
	COLUMN_POOL,
	COLUMN_OVERFLOW,
	NUM_COLUMNS
};

typedef struct Redefinition
{
	TxnAction action;
	Partition *part;
	Pool *pool; /* the claim keeps it in memory */
	Limits previous_draft;
	TimestampTz previous_drop;
	bool claims; /* the transaction's first for this pool */
} Redefinition;

static const ColumnSpec columns[NUM_COLUMNS] = {
	{"identity", TEXTOID}, {"pool", INT8OID}, {"overflow", INT8OID}};

static const IndexSpec indexes[] = {{1, {COLUMN_IDENTITY}}};

TableSpec pools = {.name = "pools",
				   .columns = columns,
				   .ncolumns = lengthof(columns),
				   .indexes = indexes,
				   .nindexes = lengthof(indexes),
				   .writes = WRITE_BIT(CMD_INSERT) | WRITE_BIT(CMD_UPDATE) |
							 WRITE_BIT(CMD_DELETE)};

static bool
find_row(Table *table, Bytes identity)
{
	ScanKeyData key;

	ScanKeyInit(&key, 1, BTEqualStrategyNumber, F_TEXTEQ, bytes_to_datum(identity));
	own_table_scan(table, 0, SnapshotSelf, &key, 1);
	return own_table_next(table, ForwardScanDirection);
}

static int32
read_limit(Table *table, int column)
{
	int64 value = own_table_int(table, column, UNLIMITED);

	return (int32) Min(Max(value, UNLIMITED), MAX_POOL_SIZE);
}

/* The newest committed definition, however old the caller's snapshot. */
Limits
read_definition(Bytes identity)
{
	Limits limits = {0};
	Table table;

	own_table_open(&table, &pools, AccessShareLock);
	recheck_scope();
	if (find_row(&table, identity))
		limits = (Limits){.size = read_limit(&table, COLUMN_POOL),
						  .overflow = read_limit(&table, COLUMN_OVERFLOW),
						  .defined = true};
	own_table_close(&table);
	return limits;
}

static void
write_definition(Table *table, Bytes identity, Limits limits)
{
	bool written = false;
	Row row = {0};

	row_add_bytes(&row, identity);
	row_add_int(&row, limits.size);
	row_add_optional_int(&row, limits.overflow, limits.overflow != UNLIMITED);
	while (!written && find_row(table, identity))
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

static void
apply_limits(Partition *part, Pool *pool)
{
	if (!pool->committed.defined && !is_claimed(&pool->claim))
	{
		pool_forget_nodes(part, pool, NEVER);
		pool_forget_slots(part, pool);
	}
	slots_trim(part, pool, slots_to_keep(pool));
	pool_notify(part, pool, true);
	pool_tidy(part, pool);
}

/* The draft is the last one by now, so the first action publishes for them all. */
static void
commit_redefinition(TxnAction *action)
{
	Redefinition *change = (Redefinition *) action;

	if (!change->claims)
		return;
	partition_lock(change->part);
	if (change->pool->draft.dropped)
		pool_forget_nodes(change->part, change->pool, change->pool->dropped_at);
	change->pool->committed = change->pool->draft;
	change->pool->committed.dropped = false;
	change->pool->claim = NO_CLAIM;
	apply_limits(change->part, change->pool);
	partition_unlock(change->part);
}

static void
undo_redefinition(TxnAction *action, SubTransactionId aborted)
{
	Redefinition *change = (Redefinition *) action;

	partition_lock(change->part);
	change->pool->draft = change->previous_draft;
	change->pool->dropped_at = change->previous_drop;
	if (change->claims)
		change->pool->claim = NO_CLAIM;
	apply_limits(change->part, change->pool);
	partition_unlock(change->part);
	pfree(change);
}

static const TxnActionType redefinition_action = {.commit = commit_redefinition,
												  .rollback = undo_redefinition};

/* Locks the pool once no other transaction is changing it. */
static bool
lock_for_change(PoolRef *ref, bool even_if_undefined)
{
	Claim awaited = NO_CLAIM;

	for (;;)
	{
		bool defined = pool_lock(ref, even_if_undefined);

		if (ref->pool == NULL || !claimed_by_other(&ref->pool->claim))
			return defined;
		unlock_and_await_claim(ref->part, ref->pool->claim, &awaited);
	}
}

static void
set_draft(PoolRef *ref, Claim claim, Limits limits, Redefinition *change)
{
	Pool *pool = ref->pool;

	*change = (Redefinition){.part = ref->part,
							 .pool = pool,
							 .previous_draft = *visible_limits(pool),
							 .previous_drop = pool->dropped_at,
							 .claims = !is_claimed(&pool->claim)};
	if (change->claims)
	{
		pool->claim = claim;
		pool->nclaimants = 0;
	}
	txn_add(&change->action, &redefinition_action);

	/*
	 * Defined again, it starts with no slots.  Promises to others last to the commit.
	 */
	if (!limits.defined)
		pool->dropped_at = ref->part->now;
	else if (!change->previous_draft.defined)
	{
		pool_forget_slots(ref->part, pool);
		if (!pool->committed.defined)
			pool_forget_nodes(ref->part, pool, NEVER);
	}
	pool->draft = limits;
	pool->draft.dropped = !limits.defined || change->previous_draft.dropped;
	slots_trim(ref->part, pool, slots_to_keep(pool));
}

/* Says whether the identity was defined before. */
static bool
redefine(Scope scope, Bytes identity, Limits limits)
{
	PoolRef ref = pool_ref(scope, identity);
	Redefinition *change;
	bool was_defined;
	bool in_use;
	Claim claim;
	Table table;

	require_writable(POOL_DEFINITIONS);
	own_table_open(&table, &pools, RowExclusiveLock);
	recheck_scope();
	change = MemoryContextAlloc(TopTransactionContext, sizeof(Redefinition));
	claim = prepare_claim();

	was_defined = lock_for_change(&ref, limits.defined);
	in_use = was_defined && !limits.defined && sessions_have_tickets(ref.pool);
	if (!in_use && (was_defined || limits.defined))
		set_draft(&ref, claim, limits, change);
	pool_unlock(&ref);

	if (in_use)
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_IN_USE),
			 errmsg("cannot drop the pool of identity \"%s\" while tickets are out",
					bytes_to_cstring(identity)),
			 errhint("Close or evict the sessions in morphreg.pool_sessions first.")));
	if (was_defined || limits.defined)
		write_definition(&table, identity, limits);
	else
		pfree(change);
	own_table_close(&table);
	return was_defined;
}

bool
pool_define(Scope scope, Bytes identity, int32 size, int32 overflow)
{
	return !redefine(scope, identity,
					 (Limits){.size = size, .overflow = overflow, .defined = true});
}

bool
pool_drop(Scope scope, Bytes identity)
{
	return redefine(scope, identity, (Limits){.defined = false});
}
