/*
 * arena.c
 *	  A fixed budget of shared memory, cut into equal blocks.
 *
 * A record takes one block and a value a chain of them, so a full arena cannot
 * fragment: any blocks that are freed serve any request.
 *
 * Free blocks sit on several lists, each behind a spinlock.  A backend frees to its
 * own list, and turns to the others only when the arena has nothing else left.
 * Only blob_copy() can throw.
 */
#include "postgres.h"

#include "port/atomics.h"
#include "storage/spin.h"

#include "core/pg/compat.h"
#include "core/store/arena.h"

#define NUM_FREE_LISTS 32

/* A longer chain is not started unless it looks likely to fit. */
#define SHORT_CHAIN_BLOCKS 8

/* A free block, or a piece of a blob. */
typedef struct ArenaBlock
{
	BlockRef next;
	char data[FLEXIBLE_ARRAY_MEMBER];
} ArenaBlock;

typedef union FreeList
{
	struct
	{
		slock_t mutex;
		BlockRef head;			/* guarded by mutex */
		pg_atomic_uint32 count; /* written under mutex, read without */
	};
	char pad[PG_CACHE_LINE_SIZE];
} FreeList;

struct Arena
{
	FreeList lists[NUM_FREE_LISTS];
	uint32 block_size;
	uint32 nblocks;
	pg_atomic_uint32 ntouched; /* later blocks were never used, nor paged in */
};

#define FIRST_BLOCK_OFFSET CACHELINEALIGN(sizeof(Arena))

Arena *
arena_create(void *memory, size_t size, uint32 block_size)
{
	Arena *arena = memory;

	Assert(block_size % BLOCK_ALIGN == 0);
	arena->block_size = block_size;
	arena->nblocks = (size - FIRST_BLOCK_OFFSET) / block_size;
	pg_atomic_init_u32(&arena->ntouched, 0);
	for (int i = 0; i < NUM_FREE_LISTS; i++)
	{
		SpinLockInit(&arena->lists[i].mutex);
		arena->lists[i].head = 0;
		pg_atomic_init_u32(&arena->lists[i].count, 0);
	}
	return arena;
}

/* Exact when nothing else is running. */
static int64
blocks_in_use(Arena *arena)
{
	int64 used = pg_atomic_read_u32(&arena->ntouched);

	for (int i = 0; i < NUM_FREE_LISTS; i++)
		used -= pg_atomic_read_u32(&arena->lists[i].count);
	return Max(used, 0);
}

int64
arena_used(Arena *arena)
{
	return blocks_in_use(arena) * arena->block_size;
}

static uint32
block_payload(const Arena *arena)
{
	return arena->block_size - offsetof(ArenaBlock, data);
}

int64
blob_blocks(const Arena *arena, Blob blob)
{
	return (blob.size + block_payload(arena) - 2) / block_payload(arena);
}

/* Would a value fit if so many blocks were freed?  If not, evicting is only harm. */
bool
arena_could_hold(Arena *arena, size_t len, int64 evictable_blocks)
{
	int64 kept = Max(blocks_in_use(arena) - evictable_blocks, 0);

	return (int64) (len / block_payload(arena)) < arena->nblocks - kept;
}

static ArenaBlock *
pop_free(Arena *arena, FreeList *list)
{
	ArenaBlock *block = NULL;

	if (pg_atomic_read_u32(&list->count) == 0)
		return NULL;
	SpinLockAcquire(&list->mutex);
	if (list->head != 0)
	{
		block = block_at(arena, list->head);
		list->head = block->next;
		pg_atomic_write_u32(&list->count, pg_atomic_read_u32(&list->count) - 1);
	}
	SpinLockRelease(&list->mutex);
	return block;
}

static ArenaBlock *
take_untouched(Arena *arena)
{
	uint32 n = pg_atomic_read_u32(&arena->ntouched);

	while (n < arena->nblocks)
		if (pg_atomic_compare_exchange_u32(&arena->ntouched, &n, n + 1))
			return (ArenaBlock *) ((char *) arena + FIRST_BLOCK_OFFSET +
								   (size_t) n * arena->block_size);
	return NULL;
}

static uint32
my_list(void)
{
	return (uint32) compat_my_backend() % NUM_FREE_LISTS;
}

static ArenaBlock *
take_block(Arena *arena)
{
	uint32 mine = my_list();
	ArenaBlock *block = pop_free(arena, &arena->lists[mine]);

	if (block == NULL)
		block = take_untouched(arena);
	for (uint32 i = 1; block == NULL && i < NUM_FREE_LISTS; i++)
		block = pop_free(arena, &arena->lists[(mine + i) % NUM_FREE_LISTS]);
	return block;
}

/* A zeroed block, or NULL when the arena is full. */
void *
block_alloc(Arena *arena)
{
	ArenaBlock *block = take_block(arena);

	if (block != NULL)
		memset(block, 0, arena->block_size);
	return block;
}

void
block_free(Arena *arena, void *block)
{
	FreeList *list = &arena->lists[my_list()];

#ifdef CLOBBER_FREED_MEMORY
	/* Memory checkers cannot see into the arena; make stale pointers crash. */
	memset(block, 0x7F, arena->block_size);
#endif
	SpinLockAcquire(&list->mutex);
	((ArenaBlock *) block)->next = list->head;
	list->head = block_ref(arena, block);
	pg_atomic_write_u32(&list->count, pg_atomic_read_u32(&list->count) + 1);
	SpinLockRelease(&list->mutex);
}

/* Overwrites *blob without freeing it.  If the value does not fit, leaves it NULL. */
bool
blob_store(Arena *arena, Blob *blob, Bytes value)
{
	uint32 payload = block_payload(arena);
	BlockRef *link = &blob->first;

	*blob = NO_BLOB;
	if (value.data == NULL)
		return true;
	if (value.len > SHORT_CHAIN_BLOCKS * payload &&
		!arena_could_hold(arena, value.len, 0))
		return false;

	for (uint32 done = 0; done < value.len; done += payload)
	{
		ArenaBlock *block = take_block(arena);

		if (block == NULL)
		{
			blob_free(arena, blob);
			return false;
		}
		block->next = 0;
		memcpy(block->data, value.data + done, Min(payload, value.len - done));
		*link = block_ref(arena, block);
		link = &block->next;
	}
	blob->size = value.len + 1;
	return true;
}

void
blob_free(Arena *arena, Blob *blob)
{
	for (BlockRef ref = blob->first; ref != 0;)
	{
		ArenaBlock *block = block_at(arena, ref);

		ref = block->next;
		block_free(arena, block);
	}
	*blob = NO_BLOB;
}

bool
blob_equals(Arena *arena, Blob blob, Bytes value)
{
	uint32 payload = block_payload(arena);
	BlockRef ref = blob.first;

	if (value.data == NULL)
		return blob_is_null(blob);
	if (blob.size != value.len + 1)
		return false;
	for (uint32 done = 0; done < value.len; done += payload)
	{
		ArenaBlock *block = block_at(arena, ref);

		if (memcmp(block->data, value.data + done, Min(payload, value.len - done)) != 0)
			return false;
		ref = block->next;
	}
	return true;
}

void
blob_read(Arena *arena, Blob blob, char *buffer)
{
	uint32 payload = block_payload(arena);
	uint32 done = 0;

	for (BlockRef ref = blob.first; ref != 0; done += payload)
	{
		ArenaBlock *block = block_at(arena, ref);

		memcpy(buffer + done, block->data, Min(payload, blob.size - 1 - done));
		ref = block->next;
	}
}

/* Allocates: under a lock, call it only while the shared state is consistent. */
Bytes
blob_copy(Arena *arena, Blob blob)
{
	char *buffer;

	if (blob_is_null(blob))
		return NO_BYTES;
	buffer = palloc(blob.size);
	blob_read(arena, blob, buffer);
	return bytes_of(buffer, blob.size - 1);
}
