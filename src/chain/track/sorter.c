/*
 * sorter.c
 *	  Sorting values by a key of bytes, within work_mem.
 *
 * The sort is fastest if keys differ in their first eight bytes.
 */
#include "postgres.h"

#include "catalog/pg_operator.h"
#include "catalog/pg_type.h"
#include "executor/tuptable.h"
#include "miscadmin.h"
#include "utils/tuplesort.h"

#include "chain/track/sorter.h"

struct Sorter
{
	Tuplesortstate *sort;
	TupleTableSlot *in;
	TupleTableSlot *out;
	bool is_sorted;
};

Sorter *
sorter_begin(void)
{
	Sorter *sorter = palloc0(sizeof(Sorter));
	TupleDesc desc = CreateTemplateTupleDesc(2);
	AttrNumber key = 1;
	Oid less = ByteaLessOperator;
	Oid collation = InvalidOid;
	bool nulls_first = false;

	TupleDescInitEntry(desc, 1, "key", BYTEAOID, -1, 0);
	TupleDescInitEntry(desc, 2, "value", BYTEAOID, -1, 0);
	sorter->sort = tuplesort_begin_heap(desc, 1, &key, &less, &collation, &nulls_first,
										work_mem, NULL, TUPLESORT_NONE);
	sorter->in = MakeSingleTupleTableSlot(desc, &TTSOpsVirtual);
	sorter->out = MakeSingleTupleTableSlot(desc, &TTSOpsMinimalTuple);
	return sorter;
}

void
sorter_add(Sorter *sorter, Bytes key, Bytes value)
{
	TupleTableSlot *slot = ExecClearTuple(sorter->in);

	slot->tts_values[0] = bytes_to_datum(key);
	slot->tts_values[1] = bytes_to_datum(value);
	slot->tts_isnull[0] = slot->tts_isnull[1] = false;
	tuplesort_puttupleslot(sorter->sort, ExecStoreVirtualTuple(slot));
	pfree(DatumGetPointer(slot->tts_values[0]));
	pfree(DatumGetPointer(slot->tts_values[1]));
}

/* Both are good until the next call, and may lie at any alignment. */
bool
sorter_next(Sorter *sorter, Bytes *key, Bytes *value)
{
	CHECK_FOR_INTERRUPTS();
	if (!sorter->is_sorted)
		tuplesort_performsort(sorter->sort);
	sorter->is_sorted = true;
	if (!tuplesort_gettupleslot(sorter->sort, true, false, sorter->out, NULL))
		return false;
	slot_getallattrs(sorter->out);
	*key = bytes_of_datum(sorter->out->tts_values[0]);
	*value = bytes_of_datum(sorter->out->tts_values[1]);
	return true;
}

void
sorter_end(Sorter *sorter)
{
	ExecDropSingleTupleTableSlot(sorter->in);
	ExecDropSingleTupleTableSlot(sorter->out);
	tuplesort_end(sorter->sort);
}
