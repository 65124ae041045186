/*
 * erase.c
 *	  Redaction and pruning.
 *
 * Erasures take turns under the lock of morphreg.log, and never take the lock of the
 * chain that they erase.  They change no hash and leave the head in place, so appends
 * can go on meanwhile, and a tracked table's commits neither wait nor deadlock.
 *
 * Each writes its log entry first.  Above READ COMMITTED, that raises 40001 if the
 * snapshot has missed another erasure.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "chain/log.h"
#include "chain/records.h"
#include "chain/tree.h"

static Snapshot
begin_erasure(const Chain *chain, ChainRows *records)
{
	if (chain->kind == CHAIN_NAMED && chain_name_is_reserved(chain->name))
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("morphreg's own chains cannot be erased"),
				 errhint("Without its record in morphreg.log, an erasure would read "
						 "as tampering.")));
	log_lock();
	records_open(records, chain, chain_push_snapshot(), RowExclusiveLock);
	return records->snapshot;
}

static void
end_erasure(ChainRows *records)
{
	chain_rows_close(records);
	PopActiveSnapshot();
	CommandCounterIncrement();
}

static compat_noreturn void
refuse_damaged(int64 seq, Fault fault)
{
	ereport(ERROR,
			(errcode(ERRCODE_DATA_CORRUPTED),
			 errmsg("cannot erase damaged record %lld", (long long) seq),
			 errdetail("Verification gives \"%s\", and an erasure must not hide that.",
					   chain_fault_names[fault]),
			 errhint("Run morphreg.chain_verify(), and restore the record from a "
					 "backup.")));
}

/* A record that was edited keeps the digest of the edit, and still fails to verify. */
bool
chain_redact(const Chain *chain, int64 seq, Bytes reason)
{
	ChainRows records;
	Snapshot snapshot = begin_erasure(chain, &records);
	Erasure erasure;
	bool found = seq > 0 &&
				 !erased_find(chain, ERASURE_REDACT, seq, snapshot, &erasure) &&
				 chain_rows_seek_last(&records, seq, seq);

	if (found)
	{
		Record record = records_current(&records);
		uint8 digest[CHAIN_HASH_BYTES];
		StringInfo entry;

		if (record.content.data == NULL || record.hash.len != CHAIN_HASH_BYTES)
			refuse_damaged(seq, FAULT_HASH);
		chain_content_digest(record.content, digest);
		erasure = (Erasure){.kind = ERASURE_REDACT,
							.seq = seq,
							.hash = record.hash,
							.kept = bytes_of(digest, sizeof(digest))};
		entry = log_begin_erasure(chain, &erasure);
		log_add_text(entry, "reason", reason);
		erasure.log_seq = log_finish(entry);
		erased_insert(chain, &erasure);
		records_redact(&records);
	}
	end_erasure(&records);
	return found;
}

/* Verifies the old records before the head, and adds them to "peaks" and "last". */
static void
pass_old_records(ChainRows *records, TimestampTz cutoff, Peaks *peaks,
				 char last[CHAIN_HASH_BYTES])
{
	MemoryContext row_context = AllocSetContextCreate(
		CurrentMemoryContext, "morphreg chain_prune", ALLOCSET_DEFAULT_SIZES);
	int64 head = records_find_head(records, 0, 0).seq;
	bool is_old = true;

	chain_rows_scan(records, peaks->size + 1, head - 1);
	while (is_old && chain_rows_next(records))
	{
		MemoryContext caller = MemoryContextSwitchTo(row_context);
		Record record = records_current(records);

		is_old = record.created_at <= cutoff;
		if (is_old)
		{
			Head previous = {peaks->size, bytes_of(last, CHAIN_HASH_BYTES)};
			Fault fault = chain_record_fault(records->chain, &record, previous,
											 records->snapshot);
			TreeHash completed[TREE_LEVELS];

			if (fault != FAULT_NONE)
				refuse_damaged(peaks->size + 1, fault);
			peaks_add(peaks, record.hash, completed);
			memcpy(last, record.hash.data, CHAIN_HASH_BYTES);
		}
		MemoryContextSwitchTo(caller);
		MemoryContextReset(row_context);
	}
	MemoryContextDelete(row_context);
}

/* The records up to this one, and their part of the tree. */
void
chain_delete_pruned(ChainRows *records, int64 last)
{
	ChainRows nodes;

	chain_rows_delete_through(records, last);
	chain_rows_open(&nodes, &tree_table, records->chain, records->snapshot,
					RowExclusiveLock);
	chain_rows_delete_through(&nodes, last);
	chain_rows_close(&nodes);
}

int64
chain_prune(const Chain *chain, TimestampTz cutoff)
{
	ChainRows records;
	Snapshot snapshot = begin_erasure(chain, &records);
	Erasure erasure;
	bool was_pruned = erased_last_prune(chain, snapshot, &erasure);
	int64 start = was_pruned ? erasure.seq : 0;
	char last[CHAIN_HASH_BYTES];
	Peaks peaks;

	if (was_pruned && !log_has_erasure(chain, &erasure, snapshot))
		refuse_damaged(1, FAULT_MISSING);
	erased_peaks(was_pruned ? &erasure : NULL, &peaks);
	memcpy(last, was_pruned ? erasure.hash.data : chain_origin.hash.data, sizeof(last));
	pass_old_records(&records, cutoff, &peaks, last);

	if (peaks.size > start)
	{
		StringInfo entry;

		erasure =
			(Erasure){.kind = ERASURE_PRUNE,
					  .seq = peaks.size,
					  .hash = bytes_of(last, sizeof(last)),
					  .kept = bytes_of(peaks.hashes, peaks.count * sizeof(TreeHash))};
		entry = log_begin_erasure(chain, &erasure);
		log_add_int(entry, "records", peaks.size - start);
		erasure.log_seq = log_finish(entry);
		erased_insert(chain, &erasure);
		chain_delete_pruned(&records, erasure.seq);
	}
	end_erasure(&records);
	return peaks.size - start;
}
