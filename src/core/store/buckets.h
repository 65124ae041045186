/*
 * buckets.h
 *	  The buckets of a hash table that spans a store's partitions.
 *
 * If each partition had buckets of its own, the records under one name would crowd
 * into a 64th of them.  So a chain mixes partitions, and a spinlock guards its links.
 * Under that lock alone, only an item's fixed fields may be read.
 */
#ifndef MORPHREG_BUCKETS_H
#define MORPHREG_BUCKETS_H

#include "core/store/arena.h"
#include "core/store/shmem.h"

/* What fits in 64 bytes, beside the lock and the count. */
#define BUCKETS_PER_LINE (sizeof(slock_t) <= 2 ? 15 : 14)

/* The lock is in the same cache line as its buckets. */
typedef struct BucketLine
{
	slock_t mutex;
	uint16 nmarked; /* see entry_mark() */
	BlockRef heads[BUCKETS_PER_LINE];
} BucketLine;

typedef struct Buckets
{
	BucketLine *lines;
	uint32 count;
} Buckets;

typedef struct Bucket
{
	slock_t *mutex;
	BlockRef *head;
} Bucket;

/* How every item in a chain begins. */
#define CHAINED_FIELDS(key)                                                            \
	uint64 key;                                                                        \
	BlockRef next

typedef struct Chained
{
	CHAINED_FIELDS(key);
} Chained;

static inline Bucket
bucket_at(const Buckets *buckets, uint32 number)
{
	BucketLine *line = &buckets->lines[number / BUCKETS_PER_LINE];

	return (Bucket){&line->mutex, &line->heads[number % BUCKETS_PER_LINE]};
}

static inline BlockRef *
next_link(void *item)
{
	return (BlockRef *) ((char *) item + offsetof(Chained, next));
}

static inline void
bucket_add(Arena *arena, Bucket bucket, void *item)
{
	SpinLockAcquire(bucket.mutex);
	*next_link(item) = *bucket.head;
	*bucket.head = block_ref(arena, item);
	SpinLockRelease(bucket.mutex);
}

static inline void
bucket_remove(Arena *arena, Bucket bucket, void *item)
{
	BlockRef self = block_ref(arena, item);
	BlockRef *link = bucket.head;

	SpinLockAcquire(bucket.mutex);
	while (*link != self)
		link = next_link(block_at(arena, *link));
	*link = *next_link(item);
	SpinLockRelease(bucket.mutex);
}

#endif
