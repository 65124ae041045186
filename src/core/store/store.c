/*
 * store.c
 *	  The register of stores, their layout in shared memory, and their limits.
 */
#include "postgres.h"

#include "storage/shmem.h"
#include "utils/guc.h"
#include "utils/timestamp.h"

#include "core/store/entry.h"
#include "core/store/timer.h"
#include "core/store/wait.h"

#define MAX_STORES 8
#define MIN_BUDGET_KB 64

/* A BlockRef reaches 32 GB. */
#define MAX_BUDGET_KB Min(16 * 1024 * 1024, MAX_KILOBYTES)

Store *stores[MAX_STORES];
int nstores = 0;

void
store_register(Store *store)
{
	Assert(process_shared_preload_libraries_in_progress && nstores < MAX_STORES);
	store->number = nstores;
	stores[nstores++] = store;
	DefineCustomIntVariable(
		store->budget_setting, psprintf("Shared memory for %s.", store->label), NULL,
		&store->budget_kb, store->default_budget_kb, MIN_BUDGET_KB, MAX_BUDGET_KB,
		PGC_POSTMASTER, GUC_UNIT_KB, NULL, NULL, NULL);
}

static char *
tranche_name(const Store *store)
{
	return psprintf("morphreg_%s", store->name);
}

static Size
budget_bytes(const Store *store)
{
	return (Size) store->budget_kb * 1024;
}

static Size
total_bytes(const Store *store)
{
	return sizeof(SharedStore) + budget_bytes(store) + store->extra_size;
}

void
store_request_memory(Store *store)
{
	RequestAddinShmemSpace(total_bytes(store));
	RequestNamedLWLockTranche(tranche_name(store), NUM_PARTITIONS + 1);
}

/* The budget pays for the hash buckets first; the rest of it is the arena. */
static void
lay_out(Store *store, LWLockPadded *locks)
{
	SharedStore *shared = store->shared;
	uint32 nblocks = budget_bytes(store) / store->block_size;
	uint32 nbuckets = Max(nblocks / 2 / NUM_PARTITIONS, 1);
	uint32 nhandle_buckets = store->ticket_gone ? (nblocks / 2) | 1 : 0;
	BlockRef *buckets = (BlockRef *) (shared + 1);
	Size bucket_bytes = CACHELINEALIGN((nbuckets * NUM_PARTITIONS + nhandle_buckets) *
									   sizeof(BlockRef));

	memset(shared, 0, sizeof(SharedStore) + bucket_bytes);
	shared->handle_buckets = buckets + (Size) nbuckets * NUM_PARTITIONS;
	shared->nhandle_buckets = nhandle_buckets;
	shared->arena = arena_create((char *) buckets + bucket_bytes,
								 budget_bytes(store) - bucket_bytes, store->block_size);

	for (int i = 0; i <= WATCHERS_PARTITION; i++)
	{
		Partition *part = &shared->partitions[i];

		part->lock = &locks[i].lock;
		part->store = store->number;
		part->number = i;
		dlist_init(&part->waiters);
		if (i == WATCHERS_PARTITION)
			break;

		part->arena = shared->arena;
		part->buckets = buckets + (Size) i * nbuckets;
		part->nbuckets = nbuckets;
		for (int kind = 0; kind < NUM_TIMER_KINDS; kind++)
			pg_atomic_init_u64(&shared->timer_bounds[kind][i], NEVER);
		for (int queue = 0; queue < NUM_QUEUES; queue++)
		{
			dlist_init(&part->queues[queue]);
			pg_atomic_init_u64(&shared->queue_bounds[queue][i], NEVER);
		}
	}

	shared->extra = (char *) buckets + budget_bytes(store);
	if (store->init_extra)
		store->init_extra(shared->extra);

	pg_atomic_init_u32(&shared->population, 0);
	for (int i = 0; i < NUM_STRIPES; i++)
	{
		SpinLockInit(&shared->stripes[i].handle_mutex);
		for (int metric = 0; metric < NUM_METRICS; metric++)
			pg_atomic_init_u64(&shared->stripes[i].metrics[metric], 0);
	}
}

void
store_attach_memory(Store *store)
{
	char *name = tranche_name(store);
	bool found;

	store->shared = ShmemInitStruct(name, total_bytes(store), &found);
	if (!found)
		lay_out(store, GetNamedLWLockTranche(name));
	pfree(name);
}

Scope
store_enter(Store *store)
{
	Scope scope = enter_scope();

	if (!store->local_to_server)
		require_primary(store->label);
	return scope;
}

/* Fires the timers that are due, so that no holder of the lock sees stale state. */
Partition *
partition_lock(Partition *part)
{
	LWLockAcquire(part->lock, LW_EXCLUSIVE);
	part->now = GetCurrentTimestamp();
	timers_fire(part);
	return part;
}

/* In the lock order.  The two may be the same. */
void
partitions_lock(Partition *one, Partition *other)
{
	partition_lock(Min(one, other));
	if (one != other)
		partition_lock(Max(one, other));
}

void
partitions_unlock(Partition *one, Partition *other)
{
	if (one != other)
		partition_unlock(other);
	partition_unlock(one);
}

int64
store_metric(Store *store, int metric)
{
	uint64 sum = 0;

	for (int i = 0; i < NUM_STRIPES; i++)
		sum += pg_atomic_read_u64(&store->shared->stripes[i].metrics[metric]);

	/* The sum is no snapshot: it may see a removal without its addition. */
	return Max((int64) sum, 0);
}

/* Takes one place under the count limit, if there is one. */
bool
store_grow(Store *store, int limit)
{
	uint32 count = pg_atomic_read_u32(&store->shared->population);

	while (count < (uint32) limit)
		if (pg_atomic_compare_exchange_u32(&store->shared->population, &count,
										   count + 1))
			return true;
	return false;
}

void
store_shrink(Store *store)
{
	pg_atomic_fetch_sub_u32(&store->shared->population, 1);
}

int64
store_purge(Store *store, Scope pattern, bool dropped)
{
	Purge purge = {.dropped = dropped};

	for (int i = 0; i < NUM_PARTITIONS; i++)
	{
		Partition *part = partition_lock(store_partition(store, i));

		entries_visit(part, store->purge_kinds, pattern, store->purge, &purge);
		if (dropped)
			wake_waiters(part, ANY_CHANNEL);
		partition_unlock(part);
	}
	return purge.removed;
}

void
report_memory_full(Store *store)
{
	ereport(ERROR,
			(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
			 errmsg("no room is left in \"%s\"", store->budget_setting),
			 errdetail("The budget is %d kB, and nothing more in it may be evicted.",
					   store->budget_kb),
			 errhint("Raise \"%s\" and restart the server, or hold less at once.",
					 store->budget_setting)));
}

void
report_count_limit(const char *setting, int limit)
{
	ereport(ERROR,
			(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
			 errmsg("the limit \"%s\" has been reached", setting),
			 errdetail("The limit is %d for the cluster, and nothing may be evicted.",
					   limit),
			 errhint("Raise \"%s\" and reload, or hold less at once.", setting)));
}
