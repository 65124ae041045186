/*
 * rows.c
 *	  One chain's rows in a table: its records, its tree or its erasures.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "utils/fmgroids.h"
#include "utils/rel.h"

#include "chain/rows.h"

/* The table whose trigger append_only is to let one statement pass. */
static Oid permit = InvalidOid;

void
chain_rows_open(ChainRows *rows, TableSpec *spec, const Chain *chain, Snapshot snapshot,
				LOCKMODE mode)
{
	own_table_open(&rows->table, spec, mode);
	rows->chain = chain;
	rows->snapshot = snapshot;
	rows->nkeys = 0;
	chain_rows_narrow(rows, chain->name);
	chain_rows_narrow(rows, chain->agent);
	chain_rows_narrow(rows, chain_thread_key(chain));
}

/* Fixes the key's next column.  Only a scan needs more of it than the value. */
void
chain_rows_narrow(ChainRows *rows, Bytes value)
{
	rows->keys[rows->nkeys++].sk_argument = bytes_to_datum(value);
}

void
chain_rows_close(ChainRows *rows)
{
	own_table_close(&rows->table);
}

void
chain_rows_scan(ChainRows *rows, int64 first, int64 last)
{
	ScanKey keys = rows->keys;
	AttrNumber seq = (AttrNumber) (rows->nkeys + 1);

	for (int i = 0; i < rows->nkeys; i++)
		ScanKeyInit(&keys[i], (AttrNumber) (i + 1), BTEqualStrategyNumber, F_TEXTEQ,
					keys[i].sk_argument);
	ScanKeyInit(&keys[seq - 1], seq, BTGreaterEqualStrategyNumber, F_INT8GE,
				Int64GetDatum(first));
	ScanKeyInit(&keys[seq], seq, BTLessEqualStrategyNumber, F_INT8LE,
				Int64GetDatum(last));
	own_table_scan(&rows->table, PRIMARY_KEY, rows->snapshot, keys, rows->nkeys + 2);
}

bool
chain_rows_next(ChainRows *rows)
{
	CHECK_FOR_INTERRUPTS();
	return own_table_next(&rows->table, ForwardScanDirection);
}

/* Moves to the last visible row in the range, if there is one. */
bool
chain_rows_seek_last(ChainRows *rows, int64 first, int64 last)
{
	chain_rows_scan(rows, first, last);
	return own_table_next(&rows->table, BackwardScanDirection);
}

int64
chain_rows_seq(ChainRows *rows)
{
	return own_table_int(&rows->table, rows->nkeys, 0);
}

/* Fills in a new row's primary key. */
void
chain_rows_start_row(const ChainRows *rows, int64 seq, Row *row)
{
	row->ncolumns = 0;
	for (int i = 0; i < rows->nkeys; i++)
		row_add(row, rows->keys[i].sk_argument);
	row_add_int(row, seq);
}

/* Replaces or deletes the scan's row, past the trigger that refuses everyone else. */
void
chain_rows_erase(ChainRows *rows, Row *replacement)
{
	permit = RelationGetRelid(rows->table.relation);
	PG_TRY();
	{
		if (!(replacement ? own_table_update(&rows->table, replacement)
						  : own_table_delete(&rows->table, true)))
			ereport(ERROR,
					(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
					 errmsg("could not erase a record due to a concurrent change"),
					 errhint("Retry the transaction.")));
	}
	PG_FINALLY();
	{
		permit = InvalidOid;
	}
	PG_END_TRY();
}

void
chain_rows_delete_through(ChainRows *rows, int64 last)
{
	chain_rows_scan(rows, 1, last);
	while (chain_rows_next(rows))
		chain_rows_erase(rows, NULL);
}

/*
 * Deletes all threads of the chain, and returns how many rows went.  This is one
 * statement, not one a row, so the caller must be a superuser at READ COMMITTED.
 */
int64
chain_rows_delete_agent(TableSpec *spec, const Chain *chain)
{
	Oid types[] = {TEXTOID, TEXTOID};
	Datum values[] = {bytes_to_datum(chain->name), bytes_to_datum(chain->agent)};
	char *statement =
		psprintf("DELETE FROM ONLY morphreg.%s WHERE chain OPERATOR(pg_catalog.=) $1 "
				 "AND agent_id OPERATOR(pg_catalog.=) $2",
				 spec->name);
	int64 ndeleted;
	Table table;

	own_table_open(&table, spec, RowExclusiveLock);
	own_table_check_write(&table, CMD_DELETE);
	SPI_connect();
	permit = RelationGetRelid(table.relation);
	PG_TRY();
	{
		if (SPI_execute_with_args(statement, lengthof(types), types, values, NULL,
								  false, 0) != SPI_OK_DELETE)
			elog(ERROR, "could not delete from \"%s\"", spec->name);
	}
	PG_FINALLY();
	{
		permit = InvalidOid;
	}
	PG_END_TRY();
	ndeleted = (int64) SPI_processed;
	SPI_finish();
	own_table_close(&table);
	return ndeleted;
}

/* It is good once, so the statements of later triggers are refused as usual. */
bool
chain_rows_use_permit(Oid relation)
{
	if (permit != relation)
		return false;
	permit = InvalidOid;
	return true;
}
