/*
 * records.h
 *	  One chain's rows in morphreg.chain_records.
 */
#ifndef MORPHREG_CHAIN_RECORDS_H
#define MORPHREG_CHAIN_RECORDS_H

#include "chain/chain.h"
#include "core/pg/table.h"

/* The primary key's text columns, then the two bounds on its seq. */
#define RECORDS_TEXT_KEYS 3
#define RECORDS_SCAN_KEYS (RECORDS_TEXT_KEYS + 2)

typedef struct Records
{
	Table table;
	Snapshot snapshot;
	ScanKeyData keys[RECORDS_SCAN_KEYS];
} Records;

extern TableSpec records_table;

extern void records_open(Records *records, const Chain *chain, Snapshot snapshot,
						 LOCKMODE mode);
extern void records_close(Records *records);

extern void records_scan_all(Records *records);
extern bool records_next(Records *records);
extern Record records_current(Records *records);

extern Head records_find_head(Records *records, int64 likely_seq, int64 earlier_seq);
extern void records_insert(Records *records, const Record *record);

#endif
