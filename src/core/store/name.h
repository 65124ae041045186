/*
 * name.h
 *	  Hashed names, and a backend-local map keyed by them.
 */
#ifndef MORPHREG_NAME_H
#define MORPHREG_NAME_H

#include "core/pg/args.h"

typedef struct HashedName
{
	uint64 space; /* a Scope, or the address of the record that this one is under */
	uint64 hash;
	Bytes bytes;
	uint8 kind; /* which of a store's record types it names */
} HashedName;

/* Room for the longest name: a pair, and the length of its first half. */
typedef struct NameBuffer
{
	char data[sizeof(uint16) + (size_t) 2 * MAX_NAME_BYTES];
} NameBuffer;

extern void name_init(void);
extern HashedName make_name(uint8 kind, uint64 space, Bytes bytes);
extern HashedName make_pair_name(uint8 kind, uint64 space, Bytes first, Bytes second,
								 NameBuffer *buffer);
extern void split_pair(Bytes pair, Bytes *first, Bytes *second);

/*
 * The map holds pointers to structs that begin with their HashedName.  Only creating
 * and adding allocate.  A NULL map is an empty one.
 */
typedef struct names_hash NameMap;

extern void *named_alloc(MemoryContext context, size_t size, const HashedName *name);
extern void name_map_add(NameMap **map, MemoryContext context, HashedName *item);
extern void *name_map_find(NameMap *map, const HashedName *name);
extern void name_map_remove(NameMap **map, const HashedName *name);
extern void name_map_free(NameMap *map);

#endif
