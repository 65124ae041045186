/*
 * ring.c
 *	  Rings in shared memory.
 *
 * A ring and its members are in the partition of (namespace, actor).  Touches arrive
 * at commit, when nothing may fail: a touch that finds no room is dropped.
 */
#include "postgres.h"

#include "core/pg/settings.h"
#include "core/store/eviction.h"
#include "core/store/timer.h"
#include "primitives.h"
#include "ring/ring.h"

/* Keeps a 40-byte id inline, and a 100-byte name in one more block. */
#define RING_BLOCK_SIZE 104

#define MAX_RING_CAPACITY 1000000
#define BY_LAST_ADMISSION 0

typedef struct Ring
{
	Entry entry;
	QueueNode recency;
	Timer age;			/* never later than its oldest member's touch */
	dlist_head members; /* oldest first; never empty while unlocked */
	int32 nmembers;
} Ring;

/* Named by its id, under its ring. */
typedef struct Member
{
	Entry entry;
	dlist_node link;
	TimestampTz touched_at;
	Blob name;
} Member;

StaticAssertDecl(sizeof(Ring) <= RING_BLOCK_SIZE, "every record must fit in a block");

int ring_capacity;
int ring_max_actors;
static double ring_ttl;

static HashedName
member_name(const Ring *ring, Bytes id)
{
	return make_name(KIND_MEMBER, (uintptr_t) ring, id);
}

static Member *
oldest_member(Ring *ring)
{
	return dlist_head_element(Member, link, &ring->members);
}

static void
free_member(Partition *part, Ring *ring, Member *member)
{
	dlist_delete(&member->link);
	ring->nmembers--;
	blob_free(part->arena, &member->name);
	entry_destroy(part, &member->entry);
	store_count(&ring_store, METRIC_ENTRIES, -1);
}

static void
trim(Partition *part, Ring *ring, int capacity)
{
	while (ring->nmembers > capacity)
		free_member(part, ring, oldest_member(ring));
}

static void
free_ring(Partition *part, Ring *ring)
{
	trim(part, ring, 0);
	queue_remove(&ring->recency);
	timer_disarm(part, TIMER_AGE, &ring->age);
	entry_destroy(part, &ring->entry);
	store_shrink(&ring_store);
	store_count(&ring_store, METRIC_RINGS, -1);
}

static void
free_if_empty(Partition *part, Ring *ring)
{
	if (ring->nmembers == 0)
		free_ring(part, ring);
}

static Ring *
create_ring(Partition *part, const HashedName *name)
{
	Ring *ring;

	if (!store_grow(&ring_store, ring_max_actors))
		return NULL;
	ring = entry_create(part, name, sizeof(Ring));
	if (ring == NULL)
	{
		store_shrink(&ring_store);
		return NULL;
	}
	dlist_init(&ring->members);
	timer_arm(part, TIMER_AGE, &ring->age, part->now);
	store_count(&ring_store, METRIC_RINGS, 1);
	return ring;
}

/* The timer is not moved at each touch, so it may fire with nothing to expire. */
static void
expire_members(Partition *part, TimerKind kind, Timer *timer)
{
	Ring *ring = record_of(Ring, age, timer);
	TimestampTz horizon = part->now - setting_duration(ring_ttl);

	while (ring->nmembers > 0 && oldest_member(ring)->touched_at <= horizon)
	{
		free_member(part, ring, oldest_member(ring));
		store_count(&ring_store, METRIC_EXPIRED, 1);
	}
	if (ring->nmembers > 0)
		timer_arm(part, TIMER_AGE, timer, oldest_member(ring)->touched_at);
	else
		free_ring(part, ring);
}

/* False, with the ring as it was, if memory is full. */
static bool
touch_member(Partition *part, Ring *ring, const Reference *touch, int flags)
{
	HashedName id = member_name(ring, touch->id);
	Member *member = entry_find(part, &id);
	bool renames = touch->name.data != NULL || (flags & TOUCH_SETS_NAME);
	Blob name = NO_BLOB;

	if (renames && member != NULL &&
		blob_equals(part->arena, member->name, touch->name))
		renames = false;
	if (renames && !blob_store(part->arena, &name, touch->name))
		return false;

	if (member != NULL)
		dlist_delete(&member->link);
	else if ((member = entry_create(part, &id, sizeof(Member))) != NULL)
	{
		ring->nmembers++;
		store_count(&ring_store, METRIC_ENTRIES, 1);
	}
	else
	{
		blob_free(part->arena, &name);
		return false;
	}

	dlist_push_tail(&ring->members, &member->link);
	member->touched_at = part->now;
	if (renames)
	{
		blob_free(part->arena, &member->name);
		member->name = name;
	}
	return true;
}

/* The ring being admitted to is spared: if it is the oldest, it loses one member. */
static bool
evict_oldest(const HashedName *spared)
{
	Partition *part;
	QueueNode *node = queue_lock_oldest(&ring_store, BY_LAST_ADMISSION, &part);
	Ring *ring;

	if (node == NULL)
		return false;
	ring = record_of(Ring, recency, node);
	if (ring == entry_find(part, spared))
		trim(part, ring, ring->nmembers - 1);
	else
	{
		store_count(&ring_store, METRIC_EVICTED, 1);
		trim(part, ring, 0);
	}
	free_if_empty(part, ring);
	partition_unlock(part);
	return true;
}

static bool
try_apply(const HashedName *name, const Reference *touch, int flags)
{
	Partition *part = partition_lock(partition_for(&ring_store, name));
	Ring *ring = entry_find(part, name);
	bool applied = false;

	if (ring == NULL)
		ring = create_ring(part, name);
	if (ring != NULL)
	{
		queue_push(part, BY_LAST_ADMISSION, &ring->recency, part->now);
		applied = touch_member(part, ring, touch, flags);
		if (!(flags & TOUCH_NO_TRIM))
			trim(part, ring, ring_capacity);
		free_if_empty(part, ring);
	}
	partition_unlock(part);
	return applied;
}

/* Runs at commit: never throws. */
void
ring_apply(const HashedName *ring, const Reference *touch, int flags)
{
	if (scope_was_dropped(ring->space))
		return;
	while (!try_apply(ring, touch, flags))
		if (!store_sweep(&ring_store) && !evict_oldest(ring))
		{
			store_count(&ring_store, METRIC_SKIPPED, 1);
			return;
		}

	/* The limit may have been lowered. */
	while (store_population(&ring_store) > ring_max_actors && evict_oldest(ring))
		;
}

/* Returns with the partition locked, whether or not there is a ring. */
static Ring *
lock_ring(const HashedName *name, Partition **part)
{
	Ring *ring;

	store_sweep_step(&ring_store);
	*part = partition_lock(partition_for(&ring_store, name));
	ring = entry_find(*part, name);

	/* The capacity may have been lowered. */
	if (ring != NULL)
		trim(*part, ring, ring_capacity);
	return ring;
}

bool
ring_exists(const HashedName *name)
{
	Partition *part;
	bool exists = lock_ring(name, &part) != NULL;

	partition_unlock(part);
	return exists;
}

/* Most recent first. */
References
ring_read(const HashedName *name)
{
	Partition *part;
	Ring *ring = lock_ring(name, &part);
	References all = {0};
	dlist_iter iter;

	if (ring != NULL)
	{
		all.items = palloc(ring->nmembers * sizeof(Reference));
		dlist_reverse_foreach (iter, &ring->members)
		{
			Member *member = dlist_container(Member, link, iter.cur);

			all.items[all.count++] =
				(Reference){entry_copy_name(part, &member->entry),
							blob_copy(part->arena, member->name), member->touched_at};
		}
	}
	partition_unlock(part);
	return all;
}

bool
ring_remove(const HashedName *name, Bytes id)
{
	Partition *part;
	Ring *ring = lock_ring(name, &part);
	Member *member = NULL;

	if (ring != NULL)
	{
		HashedName wanted = member_name(ring, id);

		member = entry_find(part, &wanted);
		if (member != NULL)
			free_member(part, ring, member);
		free_if_empty(part, ring);
	}
	partition_unlock(part);
	return member != NULL;
}

void
ring_remove_all(const HashedName *name)
{
	Partition *part;
	Ring *ring = lock_ring(name, &part);

	if (ring != NULL)
		free_ring(part, ring);
	partition_unlock(part);
}

RingSummary
ring_summarize(Partition *part, Entry *entry)
{
	Ring *ring = (Ring *) entry;
	RingSummary summary = {.nentries = Min(ring->nmembers, ring_capacity)};

	split_pair(entry_copy_name(part, entry), &summary.namespace, &summary.actor);
	summary.touched_at = dlist_tail_element(Member, link, &ring->members)->touched_at;
	return summary;
}

static void
purge_ring(Partition *part, Entry *entry, void *purge)
{
	((Purge *) purge)->removed += ((Ring *) entry)->nmembers;
	free_ring(part, (Ring *) entry);
}

static int64
evictable_bytes(void)
{
	return arena_used(ring_store.shared->arena);
}

Store ring_store = {
	.name = "ring",
	.label = "reference rings",
	.budget_setting = "morphreg.ring_memory",
	.default_budget_kb = 56 * 1024,
	.block_size = RING_BLOCK_SIZE,
	.metric_names = {[METRIC_ENTRIES] = "entries",
					 [METRIC_RINGS] = "rings",
					 [METRIC_ADMITTED] = "admitted",
					 [METRIC_SKIPPED] = "skipped",
					 [METRIC_EVICTED] = "evicted",
					 [METRIC_EXPIRED] = "expired"},
	.local_to_server = true,
	.evictable_bytes = evictable_bytes,
	.max_age_ms = &ring_ttl,
	.purge_kinds = KIND_BIT(KIND_RING),
	.purge = purge_ring,
	.purge_pending = ring_drop_pending,
	.timer_fired = expire_members,
};

void
ring_init(void)
{
	store_register(&ring_store);
	define_count_setting("morphreg.ring_capacity", "Most entries in one ring.",
						 &ring_capacity, 64, MAX_RING_CAPACITY);
	define_count_setting("morphreg.ring_max_actors", "Most rings in the cluster.",
						 &ring_max_actors, 4096, INT_MAX);
	define_time_setting("morphreg.ring_ttl", "Age at which an entry leaves its ring.",
						&ring_ttl, 30 * MS_PER_MINUTE);
}
