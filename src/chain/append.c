/*
 * append.c
 *	  Adding a record to a chain.
 *
 * The chain's lock is released only after its holder's commit is visible, so under the
 * lock SnapshotSelf shows the true head: the last committed record or our own latest,
 * even one from this statement.  It takes no predicate locks, and needs none, because
 * of two overlapping serializable appenders the second fails in check_head_visible().
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "chain/records.h"
#include "core/pg/extension.h"

#define NUM_SEQ_HINTS 4096

/* Where this session last appended, by lock key.  Only a hint: chains share slots. */
static int64 seq_hints[NUM_SEQ_HINTS];

static int64 *
seq_hint(const ChainLock *lock)
{
	return &seq_hints[(uint64) chain_advisory_key(lock->digest) % NUM_SEQ_HINTS];
}

/* A transaction must not build on a record that it cannot see. */
static void
check_head_visible(Table *table)
{
	bool isnull;
	Datum xmin = slot_getsysattr(table->row, MinTransactionIdAttributeNumber, &isnull);

	if (!TransactionIdIsCurrentTransactionId(DatumGetTransactionId(xmin)) &&
		!table_tuple_satisfies_snapshot(table->relation, table->row,
										GetTransactionSnapshot()))
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
						errmsg("could not serialize access due to concurrent append"),
						errdetail("The head of the chain is newer than this "
								  "transaction's snapshot."),
						errhint("Retry the transaction.")));
}

static void
check_head_intact(Head head)
{
	if (head.hash.len != CHAIN_HASH_BYTES || head.seq == PG_INT64_MAX)
		ereport(
			ERROR,
			(errcode(ERRCODE_DATA_CORRUPTED),
			 errmsg("cannot append after damaged record %lld", (long long) head.seq),
			 errhint("Run morphreg.chain_verify(), and restore the record from a "
					 "backup.")));
}

static void
remember_append(LastAppend *last, const Record *record)
{
	last->seq = record->seq;
	memcpy(last->hash, record->hash.data, sizeof(last->hash));
	last->subtransaction = GetCurrentSubTransactionId();
	last->command = GetCurrentCommandId(false);
}

static Head
true_head(Records *records, const ChainLock *lock)
{
	const LastAppend *last = &lock->last_append;
	Head head;

	/* Undoing the last append takes a rollback or another command. */
	if (last->subtransaction == GetCurrentSubTransactionId() &&
		last->command == GetCurrentCommandId(false))
		return (Head){last->seq, bytes_copy(bytes_of(last->hash, sizeof(last->hash)))};

	head = records_find_head(records, last->seq, *seq_hint(lock));
	if (head.seq > 0 && IsolationUsesXactSnapshot())
		check_head_visible(&records->table);
	return head;
}

Record
chain_append(const Chain *chain, Bytes content)
{
	uint8 *hash = palloc(CHAIN_HASH_BYTES);
	ChainLock *lock;
	Records records;
	Head head;
	Record record;

	require_writable("chain_append()");
	lock = chain_lock(chain, true);

	records_open(&records, chain, SnapshotSelf, RowExclusiveLock);
	head = true_head(&records, lock);
	check_head_intact(head);

	record = (Record){
		.chain = bytes_of_cstring(chain_kind_names[chain->kind]),
		.agent = chain->agent,
		.seq = head.seq + 1,
		.thread = chain->thread,
		.content = content,
		.created_at = GetCurrentTimestamp(),
		.prev_hash = head.hash,
		.hash = bytes_of(hash, CHAIN_HASH_BYTES),
	};
	chain_record_hash(&record, hash);

	/* Before the insert, whose triggers may append too. */
	remember_append(&lock->last_append, &record);
	*seq_hint(lock) = record.seq;
	records_insert(&records, &record);
	records_close(&records);
	return record;
}
