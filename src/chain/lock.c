/*
 * lock.c
 *	  Chain locks: transaction-level advisory locks, with a limit on their number.
 *
 * The lock manager owns the locks and releases them.  We only mirror which ones this
 * transaction holds, to count them.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/lock.h"
#include "utils/hsearch.h"
#include "utils/resowner.h"

#include "chain/erased.h"
#include "chain/records.h"
#include "chain/tree.h"
#include "core/pg/extension.h"
#include "core/pg/minheap.h"
#include "core/pg/settings.h"
#include "primitives.h"

#define DEFAULT_MAX_LOCKS 1000

static int max_locks = DEFAULT_MAX_LOCKS;
static HTAB *held_locks = NULL;

void
chain_init(void)
{
	own_table_register(&records_table);
	own_table_register(&tracked_records_table);
	own_table_register(&tree_table);
	own_table_register(&erased_table);
	define_count_setting("morphreg.chain_max_locks",
						 "Sets how many chains one transaction may lock.", &max_locks,
						 DEFAULT_MAX_LOCKS, PG_INT32_MAX);
}

static void
forget_lock(TxnAction *action)
{
	ChainDigest digest = record_of(ChainLock, action, action)->digest;

	hash_search(held_locks, &digest, HASH_REMOVE, NULL);
}

static void
forget_lock_on_rollback(TxnAction *action, SubTransactionId aborted)
{
	forget_lock(action);
}

static const TxnActionType lock_action = {
	.commit = forget_lock, .rollback = forget_lock_on_rollback, .dispensable = true};

/* The lock of pg_advisory_xact_lock(key).  It does not count towards the limit. */
bool
chain_lock_key(int64 key, bool wait)
{
	ResourceOwner caller = CurrentResourceOwner;
	LOCKTAG tag;
	LockAcquireResult result;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, (uint32) ((uint64) key >> 32), (uint32) key,
						 1);

	/* A cursor's locks go when it fails, though its earlier appends may stay. */
	CurrentResourceOwner = CurTransactionResourceOwner;
	result = LockAcquire(&tag, ExclusiveLock, false, !wait);
	CurrentResourceOwner = caller;
	return result != LOCKACQUIRE_NOT_AVAIL;
}

/* NULL if the lock is someone else's and "wait" is false. */
ChainLock *
chain_lock(const Chain *chain, bool wait)
{
	ChainDigest digest = chain_digest(chain);
	ChainLock *lock;

	if (held_locks == NULL)
	{
		HASHCTL info = {.keysize = sizeof(ChainDigest), .entrysize = sizeof(ChainLock)};

		held_locks =
			hash_create("morphreg chain locks", 16, &info, HASH_ELEM | HASH_BLOBS);
	}
	lock = hash_search(held_locks, &digest, HASH_FIND, NULL);
	if (lock != NULL)
		return lock;

	if (hash_get_num_entries(held_locks) >= max_locks)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("too many chains locked in one transaction"),
						errdetail("\"morphreg.chain_max_locks\" is %d.", max_locks),
						errhint("Commit in smaller batches, or raise "
								"\"morphreg.chain_max_locks\".")));
	if (!chain_lock_key(chain_advisory_key(digest), wait))
		return NULL;

	lock = hash_search(held_locks, &digest, HASH_ENTER, NULL);
	lock->last_append = (LastAppend){0};
	txn_add(&lock->action, &lock_action);
	return lock;
}

/* For a caller who reads the head itself, and so needs a snapshot after the lock. */
ChainLock *
chain_lock_for_caller(const Chain *chain, bool wait)
{
	require_primary("a chain lock");
	if (IsolationUsesXactSnapshot())
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_TRANSACTION_STATE),
			 errmsg("cannot take a chain lock above READ COMMITTED"),
			 errdetail("The transaction's snapshot is older than the lock, so it "
					   "could miss the head of the chain."),
			 errhint("Use READ COMMITTED, or morphreg.chain_append(), which works at "
					 "every isolation level.")));
	return chain_lock(chain, wait);
}
