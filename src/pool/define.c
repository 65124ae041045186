/*
 * define.c
 *	  Defining and dropping pools.
 *
 * A transaction claims the pool's record before it writes the row, and keeps its own
 * limits there as a draft until it ends.
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "core/pg/txn.h"
#include "pool/records.h"

typedef struct Redefinition
{
	TxnAction action;
	Partition *part;
	Pool *pool; /* the claim keeps it in memory */
	Draft previous_draft;
	bool claims; /* the transaction's first for this pool */
} Redefinition;

static void
finish_change(Redefinition *change)
{
	if (change->claims)
		cache_unclaim(change->part, &change->pool->cached);
	pool_apply_limits(change->part, change->pool);
	pool_tidy(change->part, change->pool);
	partition_unlock(change->part);
}

/* The draft is the last one by now, so the first action publishes for them all. */
static void
commit_redefinition(TxnAction *action)
{
	Redefinition *change = (Redefinition *) action;
	Pool *pool = change->pool;

	if (!change->claims)
		return;
	partition_lock(change->part);
	if (pool->draft.dropped_at != 0)
		pool_scheduler->dropped(change->part, pool, pool->draft.dropped_at);
	pool->committed = pool->draft.limits;
	finish_change(change);
}

static void
undo_redefinition(TxnAction *action, SubTransactionId aborted)
{
	Redefinition *change = (Redefinition *) action;

	partition_lock(change->part);
	change->pool->draft = change->previous_draft;
	finish_change(change);
	pfree(change);
}

static const TxnActionType redefinition_action = {.commit = commit_redefinition,
												  .rollback = undo_redefinition};

static void
set_draft(PoolRef *ref, Claim claim, Limits limits, Redefinition *change)
{
	Partition *part = ref->base.part;
	Pool *pool = ref->pool;
	bool was_defined = visible_limits(pool)->defined;

	*change = (Redefinition){.part = part,
							 .pool = pool,
							 .previous_draft = pool->draft,
							 .claims = !is_claimed(&pool->cached.claim)};
	if (change->claims)
	{
		pool->cached.claim = claim;
		pool->draft.dropped_at = 0;
		pool->nclaimants = 0;
		pool_tidy(part, pool);
	}
	txn_add(&change->action, &redefinition_action);
	pool->draft.limits = limits;

	/*
	 * Defined again, it starts with no slots.  Promises to others last to the commit.
	 */
	if (!limits.defined)
		pool->draft.dropped_at = part->now;
	else if (!was_defined)
	{
		pool_forget_slots(part, pool);
		if (!pool->committed.defined)
			pool_scheduler->dropped(part, pool, part->now);
	}
	pool_apply_limits(part, pool);
}

/*
 * Locks the pool once no other transaction is changing it, and says whether it is
 * defined.  Only a drop is left without a record, if it has no need of one or no room.
 */
static bool
lock_for_change(PoolRef *ref, bool drops)
{
	while ((ref->pool = cache_lock_for_change(&ref->base)) == NULL)
	{
		if ((drops && !ref->in_row.defined) || pool_create(ref) || drops)
			return ref->in_row.defined;
		partition_unlock(ref->base.part);
		pool_make_room(ref);
	}
	return visible_limits(ref->pool)->defined;
}

/* Makes a draft of what this transaction's own SQL has done to the pool's row. */
void
pool_adopt_edit(PoolRef *ref)
{
	Redefinition *change;
	Limits limits;
	bool is_known;
	Claim claim;
	Table table;

	own_table_open(&table, &pools, AccessShareLock);
	limits = read_definition(&table, ref->base.name.bytes, SnapshotSelf);
	own_table_close(&table);
	ref->pool = cache_lock(&ref->base);
	is_known =
		limits_equal(&limits, ref->pool ? visible_limits(ref->pool) : &ref->in_row);
	pool_unlock(ref);
	if (is_known)
		return;

	change = MemoryContextAlloc(TopTransactionContext, sizeof(Redefinition));
	claim = prepare_claim();
	lock_for_change(ref, false);
	set_draft(ref, claim, limits, change);
	pool_unlock(ref);
}

/* Says whether the identity was defined before. */
static bool
redefine(Scope scope, Bytes identity, Limits limits)
{
	Redefinition *change;
	bool was_defined;
	bool changes;
	bool in_use;
	Claim claim;
	Table table;
	PoolRef ref;

	require_writable("pool definitions");
	own_table_open(&table, &pools, RowExclusiveLock);
	recheck_scope();
	change = MemoryContextAlloc(TopTransactionContext, sizeof(Redefinition));
	claim = prepare_claim();
	pool_ref_init(&ref, scope, identity);

	was_defined = lock_for_change(&ref, !limits.defined);
	in_use =
		was_defined && !limits.defined && ref.pool && pool_has_live_ticket(ref.pool);
	changes = !in_use && (was_defined || limits.defined);
	if (changes && !limits.defined)
		leases_will_end(ref.base.part, &(LeaseName){scope, identity});
	if (changes && ref.pool != NULL)
		set_draft(&ref, claim, limits, change);
	else
		pfree(change);
	pool_unlock(&ref);

	if (in_use)
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_IN_USE),
			 errmsg("cannot drop the pool of identity \"%s\" while tickets are out",
					bytes_to_cstring(identity)),
			 errhint("Close or evict the sessions in morphreg.pool_sessions first.")));

	/* A drop takes no memory: with no room for a claim, it is an edit of the table. */
	if (changes && ref.pool == NULL)
		note_edit(&pools);
	if (changes)
		write_definition(&table, identity, limits);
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
