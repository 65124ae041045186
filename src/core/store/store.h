/*
 * store.h
 *	  A primitive's share of shared memory: an arena, and records in partitions.
 *
 * Locking protocol
 *
 * A record belongs to one partition, chosen by the hash of a name, and that
 * partition's LWLock guards all of it.  Records that refer to each other share a
 * partition.  Locks are taken in this order:
 *
 *	 1. heavyweight locks, and the id lock, with no partition locked
 *	 2. partitions of one store, by rising number (the watchers' is the last)
 *	 3. one spinlock: a free list, a handle stripe or a backend slot
 *
 * An error releases an LWLock but does not undo what was done under it.  So code
 * reserves every block first and links last, and calls palloc under a lock only
 * while the shared state is consistent.  Nothing else that can throw is called there.
 */
#ifndef MORPHREG_STORE_H
#define MORPHREG_STORE_H

#include "datatype/timestamp.h"

#include "core/pg/minheap.h"
#include "core/store/arena.h"
#include "core/store/name.h"
#include "core/store/scope.h"
#include "core/store/shmem.h"

#define NUM_PARTITIONS 64

/* An extra partition with no records, for backends that wait on all the others. */
#define WATCHERS_PARTITION NUM_PARTITIONS

#define NUM_QUEUES 2
#define NUM_STRIPES 64
#define NEVER PG_INT64_MAX

typedef enum TimerKind
{
	TIMER_LEASE,	/* a ticket's deadline */
	TIMER_DEADLINE, /* a primitive's own deadline */
	TIMER_AGE,		/* a moment, due once it is older than the store's max_age_ms */
	NUM_TIMER_KINDS
} TimerKind;

/* Metrics that core keeps or reads; a store numbers its own from FIRST_OWN_METRIC. */
enum
{
	METRIC_ENTRIES,
	METRIC_TICKETS,
	METRIC_LAPSED,
	FIRST_OWN_METRIC,
	NUM_METRICS = 12
};

typedef struct Partition
{
	/* Constant. */
	LWLock *lock;
	Arena *arena;
	BlockRef *buckets;
	uint32 nbuckets;
	uint8 store;
	uint8 number;

	/* Guarded by lock. */
	TimestampTz now; /* when the lock was taken */
	uint64 nlinked;	 /* entries, ever */
	uint64 nunlinked;
	MinHeap timers[NUM_TIMER_KINDS];
	dlist_head queues[NUM_QUEUES];
	dlist_head waiters;
	uint32 removals[NUM_STRIPES]; /* see entry_removals() */
} pg_attribute_aligned(PG_CACHE_LINE_SIZE) Partition;

typedef struct Stripe
{
	slock_t handle_mutex; /* guards its share of handle_buckets */
	pg_atomic_uint64 metrics[NUM_METRICS];
} pg_attribute_aligned(PG_CACHE_LINE_SIZE) Stripe;

typedef struct SharedStore
{
	Partition partitions[NUM_PARTITIONS + 1];
	Stripe stripes[NUM_STRIPES];

	/*
	 * Lower bounds on each partition's first timer and oldest queue stamp, written
	 * under its lock and read without.  They are raised only when found stale, so
	 * these cache lines are seldom written.
	 */
	pg_atomic_uint64 timer_bounds[NUM_TIMER_KINDS][NUM_PARTITIONS];
	pg_atomic_uint64 queue_bounds[NUM_QUEUES][NUM_PARTITIONS];

	/* Constant. */
	Arena *arena;
	BlockRef *handle_buckets;
	uint32 nhandle_buckets;
	void *extra; /* extra_size bytes that are the primitive's own */

	/* Whatever the store's count limit counts. */
	pg_atomic_uint32 population pg_attribute_aligned(PG_CACHE_LINE_SIZE);
} SharedStore;

/* Emptying a scope, by reset() or by a drop. */
typedef struct Purge
{
	bool dropped;
	int64 removed; /* entries */
} Purge;

typedef MinHeapNode Timer;
struct Entry;
struct Ticket;

/* A primitive fills in one of these.  Callbacks given a partition must not throw. */
typedef struct Store
{
	const char *name;
	const char *label; /* "cannot use <label> on a standby" */
	const char *budget_setting;
	int default_budget_kb;
	uint32 block_size; /* at least that of its largest record */
	const char *wait_event_name;
	const char *metric_names[NUM_METRICS];
	char ticket_tag;	  /* the first character of its tickets */
	int ticket_bytes;	  /* how many bytes they encode: at most 31 */
	bool local_to_server; /* a standby may keep its own */
	const double *max_age_ms;
	size_t extra_size;
	void (*init_extra)(void *extra);

	/* Empties a record of these kinds, and counts what went in the Purge. */
	uint32 purge_kinds;
	void (*purge)(Partition *part, struct Entry *entry, void *purge);
	/* Drops what the open transaction would add at commit. */
	void (*purge_pending)(void);
	/* Memory that is in use, but that eviction would free. */
	int64 (*evictable_bytes)(void);
	/* The timer has been disarmed. */
	void (*timer_fired)(Partition *part, TimerKind kind, Timer *timer);
	/* The ticket has ended and left its holders: pass on what it held. */
	void (*ticket_gone)(Partition *part, struct Ticket *ticket);
	/* For a store whose tickets are its own affair. */
	bool (*renew)(Bytes ticket, Duration lease);

	/* Set by core. */
	int number;
	int budget_kb;
	uint32 wait_event;
	SharedStore *shared;
} Store;

extern Store *stores[];
extern int nstores;

static inline Store *
store_of(const Partition *part)
{
	return stores[part->store];
}

static inline Partition *
store_partition(Store *store, int number)
{
	return &store->shared->partitions[number];
}

static inline Partition *
partition_for(Store *store, const HashedName *name)
{
	return store_partition(store, (int) ((name->hash >> 32) % NUM_PARTITIONS));
}

static inline void
partition_unlock(Partition *part)
{
	LWLockRelease(part->lock);
}

static inline void
store_count(Store *store, int metric, int64 change)
{
	Stripe *stripe =
		&store->shared->stripes[(uint32) compat_my_backend() % NUM_STRIPES];

	pg_atomic_fetch_add_u64(&stripe->metrics[metric], change);
}

static inline int64
store_population(Store *store)
{
	return pg_atomic_read_u32(&store->shared->population);
}

extern void store_register(Store *store);
extern void store_request_memory(Store *store);
extern void store_attach_memory(Store *store);

extern Scope store_enter(Store *store);
extern Partition *partition_lock(Partition *part);
extern void partitions_lock(Partition *one, Partition *other);
extern void partitions_unlock(Partition *one, Partition *other);
extern int64 store_metric(Store *store, int metric);
extern bool store_grow(Store *store, int limit);
extern void store_shrink(Store *store);
extern int64 store_purge(Store *store, Scope pattern, bool dropped);
extern compat_noreturn void report_memory_full(Store *store);
extern compat_noreturn void report_count_limit(const char *setting, int limit);

#endif
