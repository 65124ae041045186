/*
 * pending.c
 *	  Touches that wait for their commit, and rings as their transaction sees them.
 *
 * Each subtransaction that admits has a batch, with a log of touches for each ring.  A
 * batch stays bounded by dropping what its own later touches would push out of shared
 * memory anyway: ids beyond a ring's capacity, and rings beyond the count limit or the
 * memory budget.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "core/pg/txn.h"
#include "ring/touch_log.h"

/* Compacting no sooner than this costs O(1) a touch. */
#define COMPACTION_THRESHOLD (2 * ring_capacity + 16)

/* A batch takes up to twice the room that its touches will in shared memory. */
#define MAX_BATCH_BYTES ((size_t) ring_store.budget_kb * 1024 * 2)

typedef struct PendingRing
{
	HashedName name;
	dlist_node link;
	TouchLog log;
	bool starts_empty; /* the rings touched before it will have evicted it */

	/* While committing. */
	MinHeapNode turn;
	Touch *next_touch;
} PendingRing;

typedef struct Batch
{
	TxnAction action;
	struct Batch *older;
	NameMap *by_name;
	dlist_head rings; /* least recently touched first */
	int nrings;
	bool overflowed; /* it has dropped a ring for want of room */
	bool forgot;	 /* a touch, which may be what gave a ring its place in the list */
	int64 ncalls;
	size_t bytes;
} Batch;

static Batch *newest_batch = NULL;
static int64 calls_so_far = 0;

static PendingRing *
oldest_ring(Batch *batch)
{
	return dlist_head_element(PendingRing, link, &batch->rings);
}

static void
drop_ring(Batch *batch, PendingRing *ring)
{
	dlist_delete(&ring->link);
	name_map_remove(&batch->by_name, &ring->name);
	batch->nrings--;
	batch->bytes -= sizeof(PendingRing) + ring->name.bytes.len + ring->log.used;
	touch_log_free(&ring->log);
	pfree(ring);
}

/* Makes it the most recently touched. */
static PendingRing *
pending_ring(Batch *batch, const HashedName *name)
{
	PendingRing *ring = name_map_find(batch->by_name, name);

	if (ring == NULL)
	{
		ring = named_alloc(TopTransactionContext, sizeof(PendingRing), name);
		name_map_add(&batch->by_name, TopTransactionContext, &ring->name);
		ring->starts_empty = batch->overflowed;
		batch->nrings++;
		batch->bytes += sizeof(PendingRing) + name->bytes.len;
	}
	else
		dlist_delete(&ring->link);
	dlist_push_tail(&batch->rings, &ring->link);
	return ring;
}

static void
rewrite_log(Batch *batch, PendingRing *ring, void (*rewrite)(TouchLog *log))
{
	size_t before = ring->log.used;

	rewrite(&ring->log);
	batch->bytes += ring->log.used - before;
}

static void
evict_oldest_ring(Batch *batch)
{
	drop_ring(batch, oldest_ring(batch));
	batch->overflowed = true;
}

/* Repeats go first.  Ends well below the limit, so as to run seldom. */
static void
shrink_batch(Batch *batch)
{
	dlist_iter iter;

	dlist_foreach (iter, &batch->rings)
		rewrite_log(batch, dlist_container(PendingRing, link, iter.cur),
					touch_log_compact);
	while (batch->bytes > MAX_BATCH_BYTES / 4 * 3)
	{
		if (batch->nrings > 1)
			evict_oldest_ring(batch);
		else
			rewrite_log(batch, oldest_ring(batch), touch_log_drop_older_half);
	}
}

static void
add_touch(Batch *batch, const HashedName *name, const Reference *reference, int flags,
		  int64 order)
{
	PendingRing *ring = pending_ring(batch, name);

	if (ring->log.ntouches >= COMPACTION_THRESHOLD)
		rewrite_log(batch, ring, touch_log_compact);
	batch->bytes += touch_log_append(&ring->log, reference, flags, order);

	while (batch->nrings > ring_max_actors)
		evict_oldest_ring(batch);
	if (batch->bytes > MAX_BATCH_BYTES)
		shrink_batch(batch);
}

static void
empty_batch(Batch *batch)
{
	while (batch->nrings > 0)
		drop_ring(batch, oldest_ring(batch));
}

static void
apply_next_touch(PendingRing *ring)
{
	Reference reference = touch_reference(ring->next_touch);

	if (ring->starts_empty)
		ring_remove_all(&ring->name);
	ring->starts_empty = false;
	ring_apply(&ring->name, &reference, ring->next_touch->flags);
	ring->next_touch = touch_log_next(&ring->log, ring->next_touch);
}

static bool
exceeds_actor_limit(Batch *batch)
{
	int64 nrings = store_population(&ring_store);
	dlist_iter iter;

	dlist_foreach (iter, &batch->rings)
		nrings += !ring_exists(&dlist_container(PendingRing, link, iter.cur)->name);
	return nrings > ring_max_actors;
}

/*
 * Ring by ring is kinder to the processor's caches.  But if new rings may evict others,
 * or the list is out of order, the logs are merged back into call order.
 */
static void
commit_batch(TxnAction *action)
{
	Batch *batch = (Batch *) action;
	bool merges = batch->nrings > 1 && (batch->forgot || exceeds_actor_limit(batch));
	MinHeap turns = {NULL};
	dlist_iter iter;

	dlist_foreach (iter, &batch->rings)
	{
		PendingRing *ring = dlist_container(PendingRing, link, iter.cur);

		ring->next_touch = touch_log_next(&ring->log, NULL);
		while (ring->next_touch != NULL && !merges)
			apply_next_touch(ring);
		if (ring->next_touch != NULL)
			minheap_add(&turns, &ring->turn, ring->next_touch->order);
	}
	while (turns.least != NULL)
	{
		PendingRing *ring = record_of(PendingRing, turn, turns.least);

		minheap_remove(&turns, &ring->turn);
		apply_next_touch(ring);
		if (ring->next_touch != NULL)
			minheap_add(&turns, &ring->turn, ring->next_touch->order);
	}
	store_count(&ring_store, METRIC_ADMITTED, batch->ncalls);
	newest_batch = NULL;
}

static void
discard_batch(TxnAction *action, SubTransactionId aborted)
{
	Batch *batch = (Batch *) action;

	newest_batch = batch->older;
	empty_batch(batch);
	name_map_free(batch->by_name);
	pfree(batch);
}

static const TxnActionType batch_action = {
	.commit = commit_batch, .rollback = discard_batch, .dispensable = true};

static void
merge_ring(Batch *batch, PendingRing *ring)
{
	if (ring->starts_empty)
	{
		drop_ring(batch, pending_ring(batch, &ring->name));
		pending_ring(batch, &ring->name)->starts_empty = true;
	}
	for (Touch *touch = NULL; (touch = touch_log_next(&ring->log, touch)) != NULL;)
	{
		Reference reference = touch_reference(touch);

		add_touch(batch, &ring->name, &reference, touch->flags, touch->order);
	}
}

/* Done here because it allocates, which a subtransaction's commit must not. */
static void
merge_released_batches(void)
{
	Batch *batch;

	while ((batch = newest_batch) != NULL && batch->older != NULL &&
		   txn_owner(&batch->older->action) == txn_owner(&batch->action))
	{
		dlist_iter iter;

		dlist_foreach (iter, &batch->rings)
			merge_ring(batch->older, dlist_container(PendingRing, link, iter.cur));
		batch->older->overflowed |= batch->overflowed;
		batch->older->forgot |= batch->forgot;
		batch->older->ncalls += batch->ncalls;
		txn_remove(&batch->action);
		discard_batch(&batch->action, InvalidSubTransactionId);
	}
}

static Batch *
current_batch(void)
{
	merge_released_batches();
	if (newest_batch == NULL ||
		txn_owner(&newest_batch->action) != GetCurrentSubTransactionId())
	{
		Batch *batch = MemoryContextAllocZero(TopTransactionContext, sizeof(Batch));

		dlist_init(&batch->rings);
		batch->older = newest_batch;
		newest_batch = batch;
		txn_add(&batch->action, &batch_action);
	}
	return newest_batch;
}

void
ring_admit(const HashedName *ring, Bytes id, Bytes name)
{
	Reference reference = {id, bytes_clip(name, MAX_NAME_BYTES), GetCurrentTimestamp()};
	Batch *batch = current_batch();

	add_touch(batch, ring, &reference, 0, ++calls_so_far);
	batch->ncalls++;
}

/* Most recent first.  The text may belong to pending touches: use it at once. */
References
ring_snapshot(const HashedName *name)
{
	References committed = ring_read(name);
	List *pending = NIL;
	int ntouches = committed.count;
	Replay *replay;
	ListCell *cell;

	for (Batch *batch = newest_batch; batch != NULL; batch = batch->older)
	{
		PendingRing *ring = name_map_find(batch->by_name, name);

		if (ring == NULL)
			continue;
		pending = lcons(ring, pending);
		ntouches += ring->log.ntouches;
		if (ring->starts_empty)
		{
			committed.count = 0;
			break;
		}
	}
	if (pending == NIL)
		return committed;

	replay = replay_create(ntouches);
	for (int i = committed.count - 1; i >= 0; i--)
		replay_touch(replay, &committed.items[i], 0, 0);
	foreach (cell, pending)
		touch_log_replay(&((PendingRing *) lfirst(cell))->log, replay);
	return replay_result(replay);
}

/* Drops the pending touches of one id, or with NO_BYTES of all. */
static void
drop_pending(const HashedName *name, Bytes id)
{
	for (Batch *batch = newest_batch; batch != NULL; batch = batch->older)
	{
		PendingRing *ring = name_map_find(batch->by_name, name);

		if (ring == NULL)
			continue;
		batch->forgot = true;
		if (id.data != NULL)
			batch->bytes -= touch_log_drop_id(&ring->log, id);
		if (id.data == NULL || ring->log.ntouches == 0)
			drop_ring(batch, ring);
	}
}

bool
ring_forget(const HashedName *name, Bytes id)
{
	References seen;
	bool found = false;

	if (newest_batch == NULL)
		return ring_remove(name, id);

	seen = ring_snapshot(name);
	for (int i = 0; i < seen.count; i++)
		found |= bytes_equal(seen.items[i].id, id);
	drop_pending(name, id);
	ring_remove(name, id);
	return found;
}

int64
ring_clear(const HashedName *name)
{
	int64 count = ring_snapshot(name).count;

	drop_pending(name, NO_BYTES);
	ring_remove_all(name);
	return count;
}

void
ring_drop_pending(void)
{
	for (Batch *batch = newest_batch; batch != NULL; batch = batch->older)
	{
		empty_batch(batch);
		batch->overflowed = false;
	}
}
