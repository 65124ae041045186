/*
 * arena.h
 *	  A fixed budget of shared memory, cut into equal blocks.
 */
#ifndef MORPHREG_ARENA_H
#define MORPHREG_ARENA_H

#include "core/pg/bytes.h"

typedef struct Arena Arena;

/* Half the size of a pointer: the offset from the arena, in words.  0 is none. */
typedef uint32 BlockRef;

#define BLOCK_ALIGN 8

/* A value of any length, in a chain of blocks.  All zeroes is SQL NULL. */
typedef struct Blob
{
	BlockRef first;
	uint32 size; /* the length plus one */
} Blob;

#define NO_BLOB ((Blob){0, 0})

static inline void *
block_at(Arena *arena, BlockRef ref)
{
	return (char *) arena + (size_t) ref * BLOCK_ALIGN;
}

static inline BlockRef
block_ref(Arena *arena, const void *block)
{
	return (BlockRef) (((const char *) block - (char *) arena) / BLOCK_ALIGN);
}

static inline bool
blob_is_null(Blob blob)
{
	return blob.size == 0;
}

extern Arena *arena_create(void *memory, size_t size, uint32 block_size);
extern int64 arena_used(Arena *arena);
extern int64 blob_blocks(const Arena *arena, Blob blob);
extern bool arena_could_hold(Arena *arena, size_t len, int64 evictable_blocks);

extern void *block_alloc(Arena *arena);
extern void block_free(Arena *arena, void *block);

extern bool blob_store(Arena *arena, Blob *blob, Bytes value);
extern void blob_free(Arena *arena, Blob *blob);
extern bool blob_equals(Arena *arena, Blob blob, Bytes value);
extern void blob_read(Arena *arena, Blob blob, char *buffer);
extern Bytes blob_copy(Arena *arena, Blob blob);

#endif
