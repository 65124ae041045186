/*
 * records.c
 *	  One chain's rows in morphreg.chain_records.
 *
 * A chain's head is not stored: a row updated by every append would pile up versions
 * in a long transaction.  It is the last visible entry of the chain in the primary key.
 */
#include "postgres.h"

#include "access/itup.h"
#include "access/relscan.h"
#include "catalog/pg_type.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/timestamp.h"

#include "chain/records.h"

/* How many invisible index entries are worth stepping over one by one. */
#define SHORT_RUN 32

/* The first four are the primary key. */
enum
{
	COLUMN_CHAIN,
	COLUMN_AGENT_ID,
	COLUMN_THREAD_KEY,
	COLUMN_SEQ,
	COLUMN_THREAD_ID,
	COLUMN_CONTENT,
	COLUMN_CREATED_AT,
	COLUMN_PREV_HASH,
	COLUMN_HASH
};

#define PRIMARY_KEY 0

static const ColumnSpec columns[] = {{"chain", TEXTOID},
									 {"agent_id", TEXTOID},
									 {"thread_key", TEXTOID},
									 {"seq", INT8OID},
									 {"thread_id", TEXTOID},
									 {"content", TEXTOID},
									 {"created_at", TIMESTAMPTZOID},
									 {"prev_hash", BYTEAOID},
									 {"hash", BYTEAOID}};

static const IndexSpec indexes[] = {
	{4, {COLUMN_CHAIN, COLUMN_AGENT_ID, COLUMN_THREAD_KEY, COLUMN_SEQ}}};

TableSpec records_table = {.name = "chain_records",
						   .columns = columns,
						   .ncolumns = lengthof(columns),
						   .indexes = indexes,
						   .nindexes = lengthof(indexes),
						   .writes = WRITE_BIT(CMD_INSERT),
						   .append_only = "chain_refuse_change"};

void
records_open(Records *records, const Chain *chain, Snapshot snapshot, LOCKMODE mode)
{
	const Bytes key[RECORDS_TEXT_KEYS] = {
		[COLUMN_CHAIN] = bytes_of_cstring(chain_kind_names[chain->kind]),
		[COLUMN_AGENT_ID] = chain->agent,
		[COLUMN_THREAD_KEY] = chain_thread_key(chain),
	};

	own_table_open(&records->table, &records_table, mode);
	records->snapshot = snapshot;
	for (int i = 0; i < RECORDS_TEXT_KEYS; i++)
		ScanKeyInit(&records->keys[i], (AttrNumber) (i + 1), BTEqualStrategyNumber,
					F_TEXTEQ, bytes_to_datum(key[i]));
}

void
records_close(Records *records)
{
	own_table_close(&records->table);
}

static void
scan_between(Records *records, int64 first, int64 last)
{
	ScanKey bounds = &records->keys[RECORDS_TEXT_KEYS];

	ScanKeyInit(&bounds[0], COLUMN_SEQ + 1, BTGreaterEqualStrategyNumber, F_INT8GE,
				Int64GetDatum(first));
	ScanKeyInit(&bounds[1], COLUMN_SEQ + 1, BTLessEqualStrategyNumber, F_INT8LE,
				Int64GetDatum(last));
	own_table_scan(&records->table, PRIMARY_KEY, records->snapshot, records->keys,
				   RECORDS_SCAN_KEYS);
}

/* In seq order, including any seq that no append could have written. */
void
records_scan_all(Records *records)
{
	own_table_scan(&records->table, PRIMARY_KEY, records->snapshot, records->keys,
				   RECORDS_TEXT_KEYS);
}

bool
records_next(Records *records)
{
	return own_table_next(&records->table, ForwardScanDirection);
}

/* Good until the scan moves.  A NULL time reads as -infinity. */
Record
records_current(Records *records)
{
	Table *table = &records->table;

	slot_getallattrs(table->row);
	return (Record){
		.chain = own_table_bytes(table, COLUMN_CHAIN),
		.agent = own_table_bytes(table, COLUMN_AGENT_ID),
		.seq = own_table_int(table, COLUMN_SEQ, 0),
		.thread = own_table_bytes(table, COLUMN_THREAD_ID),
		.content = own_table_bytes(table, COLUMN_CONTENT),
		.created_at = own_table_int(table, COLUMN_CREATED_AT, DT_NOBEGIN),
		.prev_hash = own_table_bytes(table, COLUMN_PREV_HASH),
		.hash = own_table_bytes(table, COLUMN_HASH),
	};
}

/* Moves to the last visible record in the range, if there is one. */
static bool
seek_last_between(Records *records, int64 first, int64 last)
{
	scan_between(records, first, last);
	return own_table_next(&records->table, BackwardScanDirection);
}

/* The highest seq in the index, whether its row is visible or not. */
static int64
last_indexed_seq(Records *records)
{
	IndexScanDesc scan = records->table.scan;
	bool isnull;

	scan->xs_want_itup = true;
	index_rescan(scan, records->keys, RECORDS_SCAN_KEYS, NULL, 0);
	if (index_getnext_tid(scan, BackwardScanDirection) == NULL)
		return 0;
	return DatumGetInt64(
		index_getattr(scan->xs_itup, COLUMN_SEQ + 1, scan->xs_itupdesc, &isnull));
}

/*
 * A large batch that was rolled back, or has yet to commit, leaves a long run of
 * invisible entries after the head, and the former stay until vacuum.  Since seq has
 * no gaps, we can cross the run in doubling strides and then bisect.  Each probe covers
 * a range, so that a few records removed by hand do not pass for the chain's end.
 */
static bool
seek_head_before_long_run(Records *records)
{
	int64 low = 0;
	int64 high = last_indexed_seq(records);
	int64 stride = SHORT_RUN;

	while (high - low > SHORT_RUN)
	{
		int64 probe;

		stride = Min(stride, (high - low) / 2);
		probe = high - stride;
		if (seek_last_between(records, probe, probe + Min(stride, SHORT_RUN)))
			low = probe;
		else
			high = probe - 1;
		stride *= 2;
	}
	return seek_last_between(records, 1, high);
}

/* Finds the head if its seq is at least this. */
static bool
seek_head(Records *records, int64 first)
{
	IndexScanDesc scan;

	scan_between(records, first, PG_INT64_MAX);
	scan = records->table.scan;

	/* Otherwise the index would cross a run of dead entries without our knowing. */
	scan->ignore_killed_tuples = false;
	for (int i = 0; i < SHORT_RUN; i++)
	{
		if (index_getnext_tid(scan, BackwardScanDirection) == NULL)
			return false;
		if (index_fetch_heap(scan, records->table.row))
			return true;
	}
	return seek_head_before_long_run(records);
}

static bool
head_is_at(Records *records, int64 seq)
{
	return seq > 0 && seq < PG_INT64_MAX && seek_last_between(records, seq, seq + 1) &&
		   own_table_int(&records->table, COLUMN_SEQ, 0) == seq;
}

/*
 * Leaves the scan on the head, if there is one.  The guesses only save time: a B-tree
 * scan checks every entry on its first page that is in range, so the range should be
 * narrow.
 */
Head
records_find_head(Records *records, int64 likely_seq, int64 earlier_seq)
{
	Head head;

	if (!head_is_at(records, likely_seq) &&
		!(earlier_seq > 1 && seek_head(records, earlier_seq)) && !seek_head(records, 1))
		return chain_origin;

	head.seq = own_table_int(&records->table, COLUMN_SEQ, 0);
	head.hash = bytes_copy(own_table_bytes(&records->table, COLUMN_HASH));
	return head;
}

/* Only a writer that skipped the chain's lock can have taken our seq. */
static void
rethrow_insert_error(MemoryContext context, const char *primary_key)
{
	ErrorData *error;

	if (geterrcode() != ERRCODE_UNIQUE_VIOLATION)
		PG_RE_THROW();
	MemoryContextSwitchTo(context);
	error = CopyErrorData();
	if (error->constraint_name == NULL ||
		strcmp(error->constraint_name, primary_key) != 0)
		PG_RE_THROW();

	FlushErrorState();
	ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
					errmsg("could not append to the chain due to a concurrent insert"),
					errdetail("A record was inserted without the chain's lock."),
					errhint("Retry the transaction.")));
}

void
records_insert(Records *records, const Record *record)
{
	MemoryContext context = CurrentMemoryContext;
	const char *primary_key =
		get_rel_name(records->table.shape.scanned_indexes[PRIMARY_KEY]);
	Row row = {0};

	for (int i = 0; i < RECORDS_TEXT_KEYS; i++)
		row_add(&row, records->keys[i].sk_argument);
	row_add_int(&row, record->seq);
	row_add_bytes(&row, record->thread);
	row_add_bytes(&row, record->content);
	row_add_int(&row, record->created_at);
	row_add_bytes(&row, record->prev_hash);
	row_add_bytes(&row, record->hash);

	PG_TRY();
	{
		own_table_insert(&records->table, &row);
	}
	PG_CATCH();
	{
		rethrow_insert_error(context, primary_key);
	}
	PG_END_TRY();
}
