/*
 * read.c
 *	  Reading a chain's head, and checking all of its records.
 *
 * Neither takes the chain's lock: any snapshot shows a chain's first n records.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "chain/records.h"

/* As a query in a volatile function would, see the calling statement's appends. */
static void
begin_reading(Records *records, const Chain *chain)
{
	CommandCounterIncrement();
	PushActiveSnapshot(GetTransactionSnapshot());
	records_open(records, chain, GetActiveSnapshot(), AccessShareLock);
}

static void
end_reading(Records *records)
{
	records_close(records);
	PopActiveSnapshot();
}

Head
chain_head(const Chain *chain)
{
	Records records;
	Head head;

	begin_reading(&records, chain);
	head = records_find_head(&records, 0, 0);
	end_reading(&records);
	return head;
}

static bool
hash_is_right(const Chain *chain, const Record *record)
{
	uint8 hash[CHAIN_HASH_BYTES];

	/* thread_key is not hashed: it is covered by having to agree with thread_id. */
	if (chain->kind == CHAIN_MEMORY && !bytes_equal(record->thread, chain->thread))
		return false;
	if (record->content.data == NULL)
		return false;
	chain_record_hash(record, hash);
	return bytes_equal(record->hash, bytes_of(hash, sizeof(hash)));
}

static Fault
find_fault(const Chain *chain, const Record *record, Head previous, Head checkpoint)
{
	if (record->seq > previous.seq + 1)
		return FAULT_MISSING;
	if (record->seq <= previous.seq || !bytes_equal(record->prev_hash, previous.hash))
		return FAULT_LINK;
	if (!hash_is_right(chain, record))
		return FAULT_HASH;
	if (record->seq == checkpoint.seq && !bytes_equal(record->hash, checkpoint.hash))
		return FAULT_CHECKPOINT;
	return FAULT_NONE;
}

/* Every chain passes through chain_origin, so that is the checkpoint for "none". */
Verdict
chain_verify(const Chain *chain, Head checkpoint)
{
	MemoryContext row_context = AllocSetContextCreate(
		CurrentMemoryContext, "morphreg chain_verify", ALLOCSET_DEFAULT_SIZES);
	char last_hash[CHAIN_HASH_BYTES];
	Head previous = chain_origin;
	Verdict verdict = {0};
	Records records;

	begin_reading(&records, chain);
	records_scan_all(&records);
	while (records_next(&records))
	{
		MemoryContext caller;
		Record record;

		CHECK_FOR_INTERRUPTS();
		verdict.total++;
		if (verdict.fault != FAULT_NONE)
			continue;

		caller = MemoryContextSwitchTo(row_context);
		record = records_current(&records);
		verdict.fault = find_fault(chain, &record, previous, checkpoint);
		if (verdict.fault == FAULT_NONE)
		{
			memcpy(last_hash, record.hash.data, sizeof(last_hash));
			previous = (Head){record.seq, bytes_of(last_hash, sizeof(last_hash))};
		}
		else
			verdict.broken_seq = Min(record.seq, previous.seq + 1);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(row_context);
	}
	end_reading(&records);
	MemoryContextDelete(row_context);

	verdict.verified = previous.seq;
	if (verdict.fault == FAULT_NONE && checkpoint.seq > previous.seq)
	{
		verdict.fault = FAULT_CHECKPOINT;
		verdict.broken_seq = checkpoint.seq;
	}
	return verdict;
}
