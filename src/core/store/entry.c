/*
 * entry.c
 *	  Records found by name: a hash table with fixed buckets in each partition.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "utils/memutils.h"

#include "core/store/entry.h"

static inline BlockRef *
bucket_of(Partition *part, uint32 hash)
{
	return &part->buckets[((uint64) hash * part->nbuckets) >> 32];
}

static inline char *
inline_name(const Entry *entry)
{
	return (char *) entry + (size_t) entry->name_words * BLOCK_ALIGN;
}

static inline uint32
inline_len(const Partition *part, const Entry *entry)
{
	uint32 room = store_of(part)->block_size - entry->name_words * BLOCK_ALIGN;

	return Min(room, entry->name_len);
}

static inline Blob
spilled_name(const Partition *part, const Entry *entry)
{
	return (Blob){entry->spill, entry->name_len - inline_len(part, entry) + 1};
}

static bool
has_name(Partition *part, const Entry *entry, const HashedName *name)
{
	uint32 len;

	if (entry->hash != (uint32) name->hash || entry->space != name->space ||
		entry->kind != name->kind || entry->name_len != name->bytes.len)
		return false;
	len = inline_len(part, entry);
	return memcmp(inline_name(entry), name->bytes.data, len) == 0 &&
		   (entry->spill == 0 ||
			blob_equals(part->arena, spilled_name(part, entry),
						bytes_of(name->bytes.data + len, name->bytes.len - len)));
}

void *
entry_find(Partition *part, const HashedName *name)
{
	for (BlockRef ref = *bucket_of(part, name->hash); ref != 0;)
	{
		Entry *entry = block_at(part->arena, ref);

		if (has_name(part, entry, name))
			return entry;
		ref = entry->next;
	}
	return NULL;
}

/*
 * For a name that may be in any partition: the first one after this (or NULL) that is
 * worth locking.  Needs no lock.  Those it skips had no such entry a moment ago.
 */
Partition *
next_partition_with(Store *store, const HashedName *name, const Partition *after)
{
	for (int i = after ? after->number + 1 : 0; i < NUM_PARTITIONS; i++)
	{
		Partition *part = store_partition(store, i);

		if (*(volatile BlockRef *) bucket_of(part, name->hash) != 0)
			return part;
	}
	return NULL;
}

static void
link_entry(Partition *part, Entry *entry)
{
	BlockRef *bucket = bucket_of(part, entry->hash);

	entry->next = *bucket;
	*bucket = block_ref(part->arena, entry);
	part->nlinked++;
}

static void
unlink_entry(Partition *part, Entry *entry)
{
	BlockRef self = block_ref(part->arena, entry);
	BlockRef *link = bucket_of(part, entry->hash);

	while (*link != self)
		link = &((Entry *) block_at(part->arena, *link))->next;
	*link = entry->next;
	part->nunlinked++;
	part->removals[entry->hash % NUM_STRIPES]++;
}

/* A zeroed record of this size, or NULL when the arena is full. */
void *
entry_create(Partition *part, const HashedName *name, size_t size)
{
	Entry *entry = block_alloc(part->arena);
	uint32 len;
	Blob spill;

	if (entry == NULL)
		return NULL;
	entry->space = name->space;
	entry->hash = (uint32) name->hash;
	entry->kind = name->kind;
	entry->name_len = name->bytes.len;
	entry->name_words = TYPEALIGN(BLOCK_ALIGN, size) / BLOCK_ALIGN;

	len = inline_len(part, entry);
	memcpy(inline_name(entry), name->bytes.data, len);
	if (len < name->bytes.len)
	{
		if (!blob_store(part->arena, &spill,
						bytes_of(name->bytes.data + len, name->bytes.len - len)))
		{
			block_free(part->arena, entry);
			return NULL;
		}
		entry->spill = spill.first;
	}
	link_entry(part, entry);
	return entry;
}

void
entry_destroy(Partition *part, Entry *entry)
{
	Blob spill = spilled_name(part, entry);

	unlink_entry(part, entry);
	blob_free(part->arena, &spill);
	block_free(part->arena, entry);
}

/*
 * Frees the name for another entry.  Scans still find this one, under its new kind;
 * the id spreads hidden entries over the buckets.
 */
void
entry_hide(Partition *part, Entry *entry, uint8 kind, int64 id)
{
	unlink_entry(part, entry);
	entry->kind = kind;
	entry->hash = murmurhash32((uint32) id);
	link_entry(part, entry);
}

/* Allocates, like blob_copy(). */
Bytes
entry_copy_name(Partition *part, const Entry *entry)
{
	uint32 len = inline_len(part, entry);
	char *name = palloc(entry->name_len);

	memcpy(name, inline_name(entry), len);
	blob_read(part->arena, spilled_name(part, entry), name + len);
	return bytes_of(name, entry->name_len);
}

/*
 * Changes whenever an entry of this name goes, and now and then when another does.
 *
 * This is what makes it safe to read a table with the partition unlocked.  Whoever
 * writes a row keeps an entry for it until the commit.  So if the name has no entry
 * before or after the read, and this number has not moved, nobody wrote meanwhile.
 */
uint32
entry_removals(Partition *part, const HashedName *name)
{
	return part->removals[(uint32) name->hash % NUM_STRIPES];
}

/* Visits a scope's entries of some kinds: a walk over the whole partition. */
void
entries_visit(Partition *part, uint32 kinds, Scope pattern, EntryVisitor visitor,
			  void *arg)
{
	for (uint32 i = 0; i < part->nbuckets && part->nlinked > part->nunlinked; i++)
		for (BlockRef ref = part->buckets[i]; ref != 0;)
		{
			Entry *entry = block_at(part->arena, ref);
			uint64 nunlinked = part->nunlinked;

			if ((kinds & KIND_BIT(entry->kind)) && scope_matches(pattern, entry->space))
				visitor(part, entry, arg);
			ref = part->nunlinked == nunlinked ? entry->next : part->buckets[i];
		}
}

Row *
new_row(List **rows)
{
	Row *row = palloc0(sizeof(Row));

	*rows = lappend(*rows, row);
	return row;
}

typedef struct Listing
{
	EntryLister lister;
	List *rows;
} Listing;

static void
list_entry(Partition *part, Entry *entry, void *arg)
{
	Listing *listing = arg;

	listing->lister(part, entry, &listing->rows);
}

/*
 * The body of a view's function; call it with nothing locked.  Rows go to the
 * tuplestore, which may write to disk, only after their partition is unlocked.
 */
Datum
return_entries(FunctionCallInfo fcinfo, Store *store, uint32 kinds, EntryLister lister)
{
	Scope scope = store_enter(store);
	MemoryContext scratch;

	rows_begin(fcinfo);
	scratch = AllocSetContextCreate(CurrentMemoryContext, "morphreg view",
									ALLOCSET_DEFAULT_SIZES);
	for (int i = 0; i < NUM_PARTITIONS; i++)
	{
		MemoryContext old = MemoryContextSwitchTo(scratch);
		Partition *part = partition_lock(store_partition(store, i));
		Listing listing = {lister, NIL};
		ListCell *cell;

		entries_visit(part, kinds, scope, list_entry, &listing);
		partition_unlock(part);
		MemoryContextSwitchTo(old);

		foreach (cell, listing.rows)
			rows_add(fcinfo, lfirst(cell));
		MemoryContextReset(scratch);
		CHECK_FOR_INTERRUPTS();
	}
	MemoryContextDelete(scratch);
	return (Datum) 0;
}
