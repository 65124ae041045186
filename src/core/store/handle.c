/*
 * handle.c
 *	  Records found by number, whichever partition they are in.
 *
 * One hash table spans the store, behind striped spinlocks.  It only says which
 * partition to lock; a record is safe to use once it is found again under that lock.
 */
#include "postgres.h"

#include "core/store/handle.h"

#define BUCKETS_PER_LINE (PG_CACHE_LINE_SIZE / sizeof(BlockRef))

/* Returns the bucket, and takes the spinlock that guards it. */
static BlockRef *
lock_bucket(SharedStore *shared, uint64 id, slock_t **mutex)
{
	uint32 bucket = id % shared->nhandle_buckets;

	*mutex = &shared->stripes[bucket / BUCKETS_PER_LINE % NUM_STRIPES].handle_mutex;
	SpinLockAcquire(*mutex);
	return &shared->handle_buckets[bucket];
}

void
handle_add(Partition *part, Handle *handle, HandleKind kind, uint64 id)
{
	slock_t *mutex;
	BlockRef *bucket = lock_bucket(store_of(part)->shared, id, &mutex);

	*handle = (Handle){id, *bucket, kind, part->store, part->number};
	*bucket = block_ref(part->arena, handle);
	SpinLockRelease(mutex);
}

void
handle_remove(Partition *part, Handle *handle)
{
	BlockRef self = block_ref(part->arena, handle);
	slock_t *mutex;
	BlockRef *link = lock_bucket(store_of(part)->shared, handle->id, &mutex);

	while (*link != self)
		link = &((Handle *) block_at(part->arena, *link))->next;
	*link = handle->next;
	SpinLockRelease(mutex);
}

/* The caller has locked both the old partition and the new. */
void
handle_move(Partition *to, Handle *handle)
{
	slock_t *mutex;

	lock_bucket(store_of(to)->shared, handle->id, &mutex);
	handle->partition = to->number;
	SpinLockRelease(mutex);
}

static Handle *
locate(SharedStore *shared, HandleKind kind, uint64 id, int *partition)
{
	slock_t *mutex;
	Handle *found = NULL;

	for (BlockRef ref = *lock_bucket(shared, id, &mutex); ref != 0 && found == NULL;)
	{
		Handle *handle = block_at(shared->arena, ref);

		if (handle->id == id && handle->kind == kind)
		{
			found = handle;
			*partition = handle->partition;
		}
		ref = handle->next;
	}
	SpinLockRelease(mutex);
	return found;
}

/* Finds it only if it is in this partition, which the caller has locked. */
Handle *
handle_find(Partition *part, HandleKind kind, uint64 id)
{
	int partition;
	Handle *handle = locate(store_of(part)->shared, kind, id, &partition);

	return handle != NULL && partition == part->number ? handle : NULL;
}

/* Returns the handle with its partition locked, or NULL with nothing locked. */
Handle *
handle_lock(Store *store, HandleKind kind, uint64 id, Partition **part)
{
	int partition;

	while (locate(store->shared, kind, id, &partition) != NULL)
	{
		Handle *handle;

		*part = partition_lock(store_partition(store, partition));
		handle = handle_find(*part, kind, id);
		if (handle != NULL)
			return handle;
		partition_unlock(*part);
	}
	return NULL;
}
