/*
 * name.c
 *	  Hashed names, and a backend-local map keyed by them.
 */
#include "postgres.h"

#include "common/hashfn.h"

#include "core/store/name.h"

#define SMALL_MAP_SLOTS 64

/* Names come from applications' users: a secret seed stops chosen collisions. */
static uint64 hash_seed;

/* In the postmaster, so that every backend has the same. */
void
name_init(void)
{
	if (!pg_strong_random(&hash_seed, sizeof(hash_seed)))
		elog(ERROR, "could not generate a hash seed");
}

HashedName
make_name(uint8 kind, uint64 space, Bytes bytes)
{
	uint64 seed = hash_seed + space * UINT64CONST(0x9E3779B97F4A7C15) + kind;
	uint64 hash =
		hash_bytes_extended((const unsigned char *) bytes.data, (int) bytes.len, seed);

	return (HashedName){.space = space, .hash = hash, .bytes = bytes, .kind = kind};
}

/* The length in front keeps ('ab', 'c') apart from ('a', 'bc'). */
HashedName
make_pair_name(uint8 kind, uint64 space, Bytes first, Bytes second, NameBuffer *buffer)
{
	uint16 len = first.len;

	Assert(first.len <= MAX_NAME_BYTES && second.len <= MAX_NAME_BYTES);
	memcpy(buffer->data, &len, sizeof(len));
	if (first.len > 0)
		memcpy(buffer->data + sizeof(len), first.data, first.len);
	if (second.len > 0)
		memcpy(buffer->data + sizeof(len) + len, second.data, second.len);
	return make_name(kind, space,
					 bytes_of(buffer->data, sizeof(len) + len + second.len));
}

void
split_pair(Bytes pair, Bytes *first, Bytes *second)
{
	uint16 len;

	memcpy(&len, pair.data, sizeof(len));
	*first = bytes_of(pair.data + sizeof(len), len);
	*second = bytes_of(first->data + len, pair.len - sizeof(len) - len);
}

static inline bool
names_equal(const HashedName *a, const HashedName *b)
{
	return a->space == b->space && a->kind == b->kind &&
		   bytes_equal(a->bytes, b->bytes);
}

typedef struct NameSlot
{
	const HashedName *name;
	uint32 hash;
	char status;
} NameSlot;

#define SH_PREFIX names
#define SH_ELEMENT_TYPE NameSlot
#define SH_KEY_TYPE const HashedName *
#define SH_KEY name
#define SH_HASH_KEY(table, key) ((uint32) (key)->hash)
#define SH_EQUAL(table, a, b) names_equal(a, b)
#define SH_STORE_HASH
#define SH_GET_HASH(table, slot) ((slot)->hash)
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

/* A zeroed struct that begins with a HashedName, and owns a copy of this one. */
void *
named_alloc(MemoryContext context, size_t size, const HashedName *name)
{
	char *item = MemoryContextAlloc(context, size + name->bytes.len);
	HashedName *copy = (HashedName *) item;

	memset(item, 0, size);
	memcpy(item + size, name->bytes.data, name->bytes.len);
	*copy = *name;
	copy->bytes.data = item + size;
	return item;
}

void
name_map_add(NameMap **map, MemoryContext context, HashedName *item)
{
	bool found;

	if (*map == NULL)
		*map = names_create(context, 2, NULL);
	names_insert(*map, item, &found);
	Assert(!found);
}

void *
name_map_find(NameMap *map, const HashedName *name)
{
	NameSlot *slot = map ? names_lookup(map, name) : NULL;

	return slot ? unconstify(HashedName *, slot->name) : NULL;
}

/* A map may last the session: one large transaction must not leave it large. */
void
name_map_remove(NameMap **map, const HashedName *name)
{
	if (*map == NULL)
		return;
	names_delete(*map, name);
	if ((*map)->members == 0 && (*map)->size > SMALL_MAP_SLOTS)
	{
		names_destroy(*map);
		*map = NULL;
	}
}

/* Frees the map, not the items. */
void
name_map_free(NameMap *map)
{
	if (map != NULL)
		names_destroy(map);
}
