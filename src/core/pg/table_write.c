/*
 * table_write.c
 *	  Writing the extension's own tables.
 *
 * To the rest of the server, each write is an INSERT, UPDATE or DELETE of one row.
 * Triggers fire, constraints are checked, and publications need their replica identity:
 * tools such as pg_repack depend on it.  The one difference is that, as through a view,
 * the caller needs no rights on the table and meets no row-level policy.
 *
 * A statement costs several times as much as the write itself.  So where the executor
 * would have nothing to add, the row goes straight to the access methods.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_type.h"
#include "lib/stringinfo.h"
#include "parser/analyze.h"
#include "tcop/tcopprot.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "core/pg/table.h"

#define WHERE_THIS_ROW " WHERE ctid OPERATOR(pg_catalog.=) $%d"

static bool starting_own_write = false;

/* For an executor hook: is this statement ours?  Those of its triggers are not. */
bool
own_write_is_starting(void)
{
	return starting_own_write;
}

/* Raises the error that any such write would. */
void
own_table_check_write(Table *table, CmdType command)
{
	if (!(table->shape.direct_writes & WRITE_BIT(command)))
		refuse_interference(table->relation, command);
	CheckCmdReplicaIdentity(table->relation, command);
}

/* The parameters are the spec's columns, and then the row's ctid. */
static char *
statement_text(const Table *table, CmdType command)
{
	const TableSpec *spec = table->spec;
	StringInfoData names;
	StringInfoData values;

	if (command == CMD_DELETE)
		return psprintf("DELETE FROM ONLY morphreg.%s" WHERE_THIS_ROW, spec->name,
						spec->ncolumns + 1);

	/* The planner needs them in the table's order, and no rewriter will sort them. */
	initStringInfo(&names);
	initStringInfo(&values);
	for (int attnum = 1; attnum <= RelationGetDescr(table->relation)->natts; attnum++)
		for (int i = 0; i < spec->ncolumns; i++)
			if (table->shape.attnums[i] == attnum)
			{
				const char *comma = names.len > 0 ? ", " : "";

				appendStringInfo(&names, "%s%s", comma,
								 quote_identifier(spec->columns[i].name));
				appendStringInfo(&values, "%s$%d", comma, i + 1);
			}

	if (command == CMD_INSERT)
		return psprintf("INSERT INTO morphreg.%s (%s) VALUES (%s)", spec->name,
						names.data, values.data);
	return psprintf("UPDATE ONLY morphreg.%s SET (%s) = ROW(%s)" WHERE_THIS_ROW,
					spec->name, names.data, values.data, spec->ncolumns + 1);
}

/* Leaves the rewriter out, and with it the policies.  Rules have been refused. */
static PlannedStmt *
plan_statement(const char *text, const Oid *types, int ntypes)
{
	Query *query = parse_analyze_fixedparams(linitial(pg_parse_query(text)), text,
											 types, ntypes, NULL);
	int level = NewGUCNestLevel();
	PlannedStmt *plan;

	compat_target_rights(query)->checkAsUser = BOOTSTRAP_SUPERUSERID;

	/* Scanning a small table is cheaper, but takes a predicate lock on all of it. */
	set_config_option("enable_seqscan", "off", PGC_USERSET, PGC_S_SESSION,
					  GUC_ACTION_SAVE, true, 0, false);
	set_config_option("enable_tidscan", "on", PGC_USERSET, PGC_S_SESSION,
					  GUC_ACTION_SAVE, true, 0, false);
	plan = pg_plan_query(query, text, 0, NULL);
	AtEOXact_GUC(true, level);
	return plan;
}

static void
run_plan(QueryDesc *query)
{
	starting_own_write = true;
	PG_TRY();
	{
		ExecutorStart(query, 0);
	}
	PG_FINALLY();
	{
		starting_own_write = false;
	}
	PG_END_TRY();
	compat_executor_run(query);
	ExecutorFinish(query);
	ExecutorEnd(query);
	FreeQueryDesc(query);
}

/* "row" is NULL for a delete.  An update or delete has locked the scan's row. */
static void
run_statement(Table *table, CmdType command, const Row *row)
{
	MemoryContext scratch = AllocSetContextCreate(
		CurrentMemoryContext, "morphreg statement", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old = MemoryContextSwitchTo(scratch);
	int ncolumns = table->spec->ncolumns;
	ParamListInfo params = makeParamList(ncolumns + 1);
	char *text = statement_text(table, command);
	Oid types[ROW_MAX_COLUMNS + 1];

	for (int i = 0; i < ncolumns; i++)
	{
		types[i] = table->spec->columns[i].type;
		params->params[i] = (ParamExternData){row ? row->values[i] : 0,
											  !row || row->nulls[i], 0, types[i]};
	}
	types[ncolumns] = TIDOID;
	params->params[ncolumns] =
		(ParamExternData){table->row ? PointerGetDatum(&table->row->tts_tid) : 0,
						  command == CMD_INSERT, 0, TIDOID};

	/* The row may be newer than the transaction's snapshot. */
	CommandCounterIncrement();
	PushCopiedSnapshot(GetLatestSnapshot());
	run_plan(CreateQueryDesc(plan_statement(text, types, ncolumns + 1), text,
							 GetActiveSnapshot(), InvalidSnapshot, None_Receiver,
							 params, NULL, 0));
	PopActiveSnapshot();

	MemoryContextSwitchTo(old);
	MemoryContextDelete(scratch);
}

/* Locking first keeps a lost race from being a serialization failure. */
static bool
change_by_statement(Table *table, CmdType command, const Row *row, bool wait)
{
	ItemPointerData tid = table->row->tts_tid;
	TM_FailureData failure;

	CommandCounterIncrement();
	if (table_tuple_lock(
			table->relation, &tid, SnapshotSelf, table->row, GetCurrentCommandId(true),
			command == CMD_DELETE ? LockTupleExclusive : LockTupleNoKeyExclusive,
			wait ? LockWaitBlock : LockWaitSkip, 0, &failure) != TM_Ok)
		return false;
	run_statement(table, command, row);
	return true;
}

static void
insert_into_index(Table *table, Oid oid, TupleTableSlot *slot)
{
	Relation index = index_open(oid, RowExclusiveLock);
	Form_pg_index form = index->rd_index;
	Datum values[INDEX_MAX_KEYS];
	bool nulls[INDEX_MAX_KEYS];

	for (int i = 0; i < form->indnatts; i++)
		values[i] = slot_getattr(slot, form->indkey.values[i], &nulls[i]);
	index_insert(index, values, nulls, &slot->tts_tid, table->relation,
				 form->indisunique ? UNIQUE_CHECK_YES : UNIQUE_CHECK_NO, false, NULL);
	index_close(index, NoLock);
}

static bool
passes_filter(const Row *row, const IndexFilter *filter)
{
	return filter == NULL ||
		   (!row->nulls[filter->column] &&
			index_filter_admits(filter, bytes_of_datum(row->values[filter->column])));
}

/* False, with nothing written, if the row breaks a NOT NULL constraint. */
static bool
insert_directly(Table *table, const Row *row)
{
	TupleTableSlot *slot = table_slot_create(table->relation, NULL);
	TupleDesc desc = slot->tts_tupleDescriptor;
	bool valid = true;

	/* Dropped columns stay NULL. */
	memset(slot->tts_isnull, true, desc->natts * sizeof(bool));
	for (int i = 0; i < row->ncolumns; i++)
	{
		int position = table->shape.attnums[i] - 1;

		slot->tts_values[position] = row->values[i];
		slot->tts_isnull[position] = row->nulls[i];
		valid &= !row->nulls[i] || !TupleDescAttr(desc, position)->attnotnull;
	}
	if (valid)
	{
		simple_table_tuple_insert(table->relation, ExecStoreVirtualTuple(slot));
		for (int i = 0; i < table->shape.nindexes; i++)
			if (passes_filter(row, table->shape.filters[i]))
				insert_into_index(table, table->shape.all_indexes[i], slot);
	}
	ExecDropSingleTupleTableSlot(slot);
	return valid;
}

void
own_table_insert(Table *table, Row *row)
{
	Assert(row->ncolumns == table->spec->ncolumns);
	if ((table->shape.direct_writes & WRITE_BIT(CMD_INSERT)) &&
		insert_directly(table, row))
		return;
	own_table_check_write(table, CMD_INSERT);
	run_statement(table, CMD_INSERT, row);
}

/* Replaces the scan's row.  False if another transaction got to it first. */
bool
own_table_update(Table *table, Row *row)
{
	own_table_check_write(table, CMD_UPDATE);
	return change_by_statement(table, CMD_UPDATE, row, true);
}

/* Deletes the scan's row.  False if another transaction got to it first. */
bool
own_table_delete(Table *table, bool wait)
{
	TM_FailureData failure;

	own_table_check_write(table, CMD_DELETE);
	if (!(table->shape.direct_writes & WRITE_BIT(CMD_DELETE)))
		return change_by_statement(table, CMD_DELETE, NULL, wait);
	return table_tuple_delete(table->relation, &table->row->tts_tid,
							  GetCurrentCommandId(true), SnapshotSelf, InvalidSnapshot,
							  wait, &failure, false) == TM_Ok;
}
