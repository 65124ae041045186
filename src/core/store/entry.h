/*
 * entry.h
 *	  Records found by name.  Everything here needs the partition's lock, except
 *	  where it says otherwise.
 */
#ifndef MORPHREG_ENTRY_H
#define MORPHREG_ENTRY_H

#include "nodes/pg_list.h"

#include "core/pg/rows.h"
#include "core/store/store.h"

/* The first member of a record.  The name fills the rest of the block, then spills. */
typedef struct Entry
{
	uint64 space;
	BlockRef next; /* in the bucket */
	uint32 hash;
	BlockRef spill;
	uint16 name_len;
	uint8 name_words; /* where the name starts, in units of BLOCK_ALIGN */
	uint8 kind;
} Entry;

/* May remove any entries; the scan then steps back, and may visit some again. */
typedef void (*EntryVisitor)(Partition *part, Entry *entry, void *arg);

/* Appends a Row for each line of a view that the entry stands for. */
typedef void (*EntryLister)(Partition *part, Entry *entry, List **rows);

extern void *entry_find(Partition *part, const HashedName *name);
extern Partition *next_partition_with(Store *store, const HashedName *name,
									  const Partition *after);
extern void *entry_create(Partition *part, const HashedName *name, size_t size);
extern void entry_destroy(Partition *part, Entry *entry);
extern void entry_hide(Partition *part, Entry *entry, uint8 kind, int64 id);
extern Bytes entry_copy_name(Partition *part, const Entry *entry);
extern uint32 entry_removals(Partition *part, const HashedName *name);
extern void entries_visit(Partition *part, uint32 kinds, Scope pattern,
						  EntryVisitor visitor, void *arg);

extern Row *new_row(List **rows);
extern Datum return_entries(FunctionCallInfo fcinfo, Store *store, uint32 kinds,
							EntryLister lister);

#define KIND_BIT(kind) (1U << (kind))

#endif
