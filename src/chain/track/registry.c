/*
 * registry.c
 *	  Which table has which chain: morphreg.tracked_tables.
 *
 * The triggers take no arguments and look here, so that putting one on another table
 * cannot write to this table's chain.  The table is a regclass, which follows a rename,
 * and goes through a dump by name.
 *
 * A row changes only while its table's writers are locked out, so they read it with
 * SnapshotSelf, whatever their isolation level.
 */
#include "postgres.h"

#include "catalog/partition.h"
#include "catalog/pg_type.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "chain/track/registry.h"

enum
{
	COLUMN_CHAIN,
	COLUMN_RELATION,
	COLUMN_ACTIVE,
	COLUMN_SPLIT_BY,
	COLUMN_OMIT,
	COLUMN_COLUMNS
};

enum
{
	BY_CHAIN,
	BY_RELATION
};

static const ColumnSpec columns[] = {{"chain", TEXTOID},	 {"relation", REGCLASSOID},
									 {"active", BOOLOID},	 {"split_by", TEXTOID},
									 {"omit", TEXTARRAYOID}, {"columns", TEXTARRAYOID}};

static const IndexSpec indexes[] = {{1, {COLUMN_CHAIN}}, {1, {COLUMN_RELATION}}};

TableSpec registry_table = {.name = "tracked_tables",
							.columns = columns,
							.ncolumns = lengthof(columns),
							.indexes = indexes,
							.nindexes = lengthof(indexes),
							.writes = WRITE_BIT(CMD_INSERT) | WRITE_BIT(CMD_UPDATE)};

/* A NULL becomes the empty name, which no column has. */
List *
names_of_array(Datum array)
{
	ArrayIterator elements = array_create_iterator(DatumGetArrayTypeP(array), 0, NULL);
	List *names = NIL;
	Datum name;
	bool isnull;

	while (array_iterate(elements, &name, &isnull))
		names = lappend(names, isnull ? pstrdup("") : TextDatumGetCString(name));
	return names;
}

static Datum
array_of_names(const List *names)
{
	ArrayBuildState *array = initArrayResult(TEXTOID, CurrentMemoryContext, false);
	ListCell *cell;

	foreach (cell, names)
		accumArrayResult(array, CStringGetTextDatum(lfirst(cell)), false, TEXTOID,
						 CurrentMemoryContext);
	return makeArrayResult(array, CurrentMemoryContext);
}

bool
names_contain(const List *names, const char *name)
{
	ListCell *cell;

	foreach (cell, names)
		if (strcmp(lfirst(cell), name) == 0)
			return true;
	return false;
}

static List *
read_names(Table *table, int column)
{
	bool isnull;
	Datum array = own_table_datum(table, column, &isnull);

	return isnull ? NIL : names_of_array(array);
}

static Tracking *
read_row(Table *table)
{
	Tracking *tracking = palloc(sizeof(Tracking));
	Bytes split_by = own_table_bytes(table, COLUMN_SPLIT_BY);
	bool isnull;

	tracking->chain = bytes_to_cstring(own_table_bytes(table, COLUMN_CHAIN));
	tracking->relation =
		DatumGetObjectId(own_table_datum(table, COLUMN_RELATION, &isnull));
	tracking->is_active = DatumGetBool(own_table_datum(table, COLUMN_ACTIVE, &isnull));
	tracking->split_by = split_by.data ? bytes_to_cstring(split_by) : NULL;
	tracking->omit = read_names(table, COLUMN_OMIT);
	tracking->columns = read_names(table, COLUMN_COLUMNS);
	return tracking;
}

static bool
seek(Table *table, int index, Datum value)
{
	ScanKeyData key;

	ScanKeyInit(&key, 1, BTEqualStrategyNumber, index == BY_CHAIN ? F_TEXTEQ : F_OIDEQ,
				value);
	own_table_scan(table, index, SnapshotSelf, &key, 1);
	return own_table_next(table, ForwardScanDirection);
}

static Tracking *
find(int index, Datum value)
{
	Tracking *tracking;
	Table table;

	own_table_open(&table, &registry_table, AccessShareLock);
	tracking = seek(&table, index, value) ? read_row(&table) : NULL;
	own_table_close(&table);
	return tracking;
}

/* NULL if the table was never tracked. */
Tracking *
registry_find(Oid relation)
{
	return find(BY_RELATION, ObjectIdGetDatum(relation));
}

Tracking *
registry_find_chain(const char *chain)
{
	return find(BY_CHAIN, CStringGetTextDatum(chain));
}

/* The active tracking of this table, or of one that it is a partition of; or NULL. */
Tracking *
registry_find_covering(Oid relation)
{
	for (;;)
	{
		Tracking *tracking = registry_find(relation);

		if (tracking != NULL && tracking->is_active)
			return tracking;
		if (!get_rel_relispartition(relation))
			return NULL;

		/* One that is being detached keeps the row trigger until that is done. */
		relation = get_partition_parent(relation, true);
	}
}

/* Some of their tables may have been dropped. */
List *
registry_all(void)
{
	List *all = NIL;
	Table table;

	own_table_open(&table, &registry_table, AccessShareLock);
	own_table_scan(&table, BY_CHAIN, SnapshotSelf, NULL, 0);
	while (own_table_next(&table, ForwardScanDirection))
		all = lappend(all, read_row(&table));
	own_table_close(&table);
	return all;
}

/* Replaces whatever the chain had.  The caller holds the log's lock. */
void
registry_store(const Tracking *tracking)
{
	Row row = {0};
	Table table;

	row_add_cstring(&row, tracking->chain);
	row_add(&row, ObjectIdGetDatum(tracking->relation));
	row_add_bool(&row, tracking->is_active);
	row_add_cstring(&row, tracking->split_by);
	row_add(&row, array_of_names(tracking->omit));
	row_add(&row, array_of_names(tracking->columns));

	own_table_open(&table, &registry_table, RowExclusiveLock);
	if (!seek(&table, BY_CHAIN, row.values[COLUMN_CHAIN]) ||
		!own_table_update(&table, &row))
		own_table_insert(&table, &row);
	own_table_close(&table);
}
