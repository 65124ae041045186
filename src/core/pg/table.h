/*
 * table.h
 *	  Reading and writing the extension's own tables.
 */
#ifndef MORPHREG_TABLE_H
#define MORPHREG_TABLE_H

#include "access/genam.h"
#include "access/skey.h"
#include "executor/tuptable.h"
#include "utils/relcache.h"

#include "core/pg/extension.h"
#include "core/pg/rows.h"

/* Declare it static. */
typedef struct TableSpec
{
	RelationName relation;
	int ncolumns;
	const Oid *types; /* of the columns, as the C code expects them */
} TableSpec;

typedef struct Table
{
	Relation relation;
	TupleTableSlot *row; /* the row that the scan stands on */
	Relation index;
	IndexScanDesc scan;
	bool is_reader;
} Table;

extern void own_table_open(Table *table, TableSpec *spec, LOCKMODE mode);
extern void own_table_close(Table *table);

extern void own_table_scan(Table *table, RelationName *index, Snapshot snapshot,
						   ScanKey keys, int nkeys);
extern bool own_table_next(Table *table, ScanDirection direction);
extern Bytes own_table_bytes(Table *table, int column);
extern int64 own_table_int(Table *table, int column, int64 if_null);

extern void own_table_insert(Table *table, Row *row);
extern bool own_table_update(Table *table, Row *row);
extern bool own_table_delete(Table *table, bool wait);

#endif
