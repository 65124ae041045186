/*
 * table.c
 *	  Reading and writing the extension's own tables.
 *
 * This goes through the table and index access methods, not SPI.  Callers then need
 * no rights on the tables, nothing depends on search_path, and a scan can use
 * SnapshotSelf, which sees the newest committed row at any isolation level and takes
 * no predicate locks.  As with system catalogs, triggers do not fire.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_am.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "core/pg/compat.h"
#include "core/pg/table.h"

/* Tuples are formed blind, so an altered table must not get past this. */
static void
check_shape(Relation relation, const TableSpec *spec)
{
	TupleDesc desc = RelationGetDescr(relation);
	bool same =
		relation->rd_rel->relkind == RELKIND_RELATION && desc->natts == spec->ncolumns;

	for (int i = 0; same && i < desc->natts; i++)
		same = TupleDescAttr(desc, i)->atttypid == spec->types[i];
	if (!same)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("table \"morphreg.%s\" does not have the expected columns",
						spec->relation.name),
				 errhint("Undo changes to the table, or run ALTER EXTENSION "
						 "morphreg UPDATE.")));
}

/*
 * As with catalogs, a reader's lock ends with the reading.  Otherwise maintenance would
 * queue behind a sleeper, or deadlock with the commit that writes the receipt.
 */
void
own_table_open(Table *table, TableSpec *spec, LOCKMODE mode)
{
	*table = (Table){.is_reader = mode == AccessShareLock};

	/* If it was dropped while we waited for the lock, there may be a new one. */
	while ((table->relation =
				try_table_open(extension_relation(&spec->relation), mode)) == NULL)
		if (!extension_exists())
			report_not_installed();
	check_shape(table->relation, spec);
}

static void
end_scan(Table *table)
{
	if (table->scan == NULL)
		return;
	index_endscan(table->scan);
	index_close(table->index, AccessShareLock);
	table->scan = NULL;
}

void
own_table_close(Table *table)
{
	if (table->row)
		ExecDropSingleTupleTableSlot(table->row);
	end_scan(table);
	table_close(table->relation, table->is_reader ? AccessShareLock : NoLock);
}

/* Starts an index scan, in place of any earlier one.  Keys name index columns. */
void
own_table_scan(Table *table, RelationName *index, Snapshot snapshot, ScanKey keys,
			   int nkeys)
{
	end_scan(table);
	if (table->row == NULL)
		table->row = table_slot_create(table->relation, NULL);
	table->index = index_open(extension_relation(index), AccessShareLock);
	table->scan =
		compat_index_beginscan(table->relation, table->index, snapshot, nkeys);
	index_rescan(table->scan, keys, nkeys, NULL, 0);
}

bool
own_table_next(Table *table, ScanDirection direction)
{
	return index_getnext_slot(table->scan, direction, table->row);
}

/* Columns count from 0.  The result may point into the row: copy it to keep it. */
Bytes
own_table_bytes(Table *table, int column)
{
	bool isnull;
	Datum value = slot_getattr(table->row, column + 1, &isnull);

	return isnull ? NO_BYTES : bytes_of_datum(value);
}

/* For bigint and timestamptz columns. */
int64
own_table_int(Table *table, int column, int64 if_null)
{
	bool isnull;
	Datum value = slot_getattr(table->row, column + 1, &isnull);

	return isnull ? if_null : DatumGetInt64(value);
}

static TupleTableSlot *
slot_from_row(Table *table, const Row *row)
{
	TupleTableSlot *slot = table_slot_create(table->relation, NULL);

	Assert(row->ncolumns == slot->tts_tupleDescriptor->natts);
	memcpy(slot->tts_values, row->values, row->ncolumns * sizeof(Datum));
	memcpy(slot->tts_isnull, row->nulls, row->ncolumns * sizeof(bool));
	return ExecStoreVirtualTuple(slot);
}

/* Through the executor, so that indexes added by the owner are kept up too. */
static void
index_row(Table *table, TupleTableSlot *slot, bool update, bool only_summarizing)
{
	EState *estate = CreateExecutorState();
	MemoryContext old = MemoryContextSwitchTo(estate->es_query_cxt);
	ResultRelInfo *target = makeNode(ResultRelInfo);

	InitResultRelInfo(target, table->relation, 0, NULL, 0);
	ExecOpenIndices(target, false);
	compat_index_row(target, slot, estate, update, only_summarizing);
	ExecCloseIndices(target);
	MemoryContextSwitchTo(old);
	FreeExecutorState(estate);
}

/* A B-tree on plain columns, whose entries need nothing from the executor. */
static bool
is_simple_index(Relation index)
{
	return index->rd_rel->relam == BTREE_AM_OID && index->rd_index->indisready &&
		   index->rd_index->indimmediate && !index->rd_index->indisexclusion &&
		   heap_attisnull(index->rd_indextuple, Anum_pg_index_indexprs, NULL) &&
		   heap_attisnull(index->rd_indextuple, Anum_pg_index_indpred, NULL);
}

static void
insert_into_simple_index(Table *table, Relation index, TupleTableSlot *slot)
{
	Form_pg_index form = index->rd_index;
	Datum values[INDEX_MAX_KEYS];
	bool nulls[INDEX_MAX_KEYS];

	for (int i = 0; i < form->indnatts; i++)
		values[i] = slot_getattr(slot, form->indkey.values[i], &nulls[i]);
	index_insert(index, values, nulls, &slot->tts_tid, table->relation,
				 form->indisunique ? UNIQUE_CHECK_YES : UNIQUE_CHECK_NO, false, NULL);
}

/*
 * Setting up the executor is a tenth of an insert: skip it if all indexes are simple.
 */
static bool
index_row_directly(Table *table, TupleTableSlot *slot)
{
	List *indexes = NIL;
	bool simple = true;
	ListCell *cell;

	foreach (cell, RelationGetIndexList(table->relation))
	{
		indexes = lappend(indexes, index_open(lfirst_oid(cell), RowExclusiveLock));
		simple &= is_simple_index(llast(indexes));
	}
	foreach (cell, indexes)
	{
		if (simple)
			insert_into_simple_index(table, lfirst(cell), slot);
		index_close(lfirst(cell), NoLock);
	}
	return simple;
}

void
own_table_insert(Table *table, Row *row)
{
	TupleTableSlot *slot = slot_from_row(table, row);

	simple_table_tuple_insert(table->relation, slot);
	if (!index_row_directly(table, slot))
		index_row(table, slot, false, false);
	ExecDropSingleTupleTableSlot(slot);
}

/* Replaces the scan's row.  False if another transaction got to it first. */
bool
own_table_update(Table *table, Row *row)
{
	TupleTableSlot *slot = slot_from_row(table, row);
	TM_FailureData failure;
	LockTupleMode mode;
	CompatUpdateIndexes indexes;
	bool updated =
		table_tuple_update(table->relation, &table->row->tts_tid, slot,
						   GetCurrentCommandId(true), SnapshotSelf, InvalidSnapshot,
						   true, &failure, &mode, &indexes) == TM_Ok;

	if (updated && indexes)
		index_row(table, slot, true, compat_only_summarizing(indexes));
	ExecDropSingleTupleTableSlot(slot);
	return updated;
}

/* Deletes the scan's row.  False if another transaction got to it first. */
bool
own_table_delete(Table *table, bool wait)
{
	TM_FailureData failure;

	return table_tuple_delete(table->relation, &table->row->tts_tid,
							  GetCurrentCommandId(true), SnapshotSelf, InvalidSnapshot,
							  wait, &failure, false) == TM_Ok;
}
