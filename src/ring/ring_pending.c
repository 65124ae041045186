/*
 * ring_pending.c
 *	  Touches that wait for their commit, and rings as their transaction sees them.
 *
 * Each subtransaction that admits has a batch: its touches in call order, and the
 * same touches by ring.  A batch stays bounded by dropping what its own later touches
 * would push out of shared memory anyway: ids beyond a ring's capacity, and rings
 * beyond the count limit or the memory budget.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "core/txn.h"
#include "ring/replay.h"

/* Compacting no sooner than this costs O(1) a touch. */
#define COMPACTION_THRESHOLD (ring_capacity * 3 / 2 + 16)

/* A batch takes up to twice the room that its touches will in shared memory. */
#define MAX_BATCH_BYTES ((size_t) ring_store.budget_kb * 1024 * 2)

typedef struct PendingRing
{
	HashedName name;
	dlist_node link;
	dlist_head touches;
	int ntouches;
} PendingRing;

typedef struct Touch
{
	dlist_node batch_link;
	dlist_node ring_link;
	PendingRing *ring;
	TimestampTz called_at;
	uint16 id_len;
	int16 name_len; /* -1 for NULL */
	uint8 flags;
	bool keep;						  /* while compacting */
	char text[FLEXIBLE_ARRAY_MEMBER]; /* the id, then the name */
} Touch;

typedef struct Batch
{
	TxnAction action;
	struct Batch *older;
	NameMap *by_name;
	dlist_head rings; /* least recently touched first */
	dlist_head touches;
	int nrings;
	int64 ncalls;
	size_t bytes;
} Batch;

static Batch *newest_batch = NULL;

static Reference
touch_reference(const Touch *touch)
{
	Reference reference = {bytes_of(touch->text, touch->id_len), NO_BYTES,
						   touch->called_at};

	if (touch->name_len >= 0)
		reference.name = bytes_of(touch->text + touch->id_len, touch->name_len);
	return reference;
}

static size_t
touch_size(const Reference *reference)
{
	return offsetof(Touch, text) + reference->id.len + reference->name.len;
}

/* The caller links it into both lists. */
static Touch *
make_touch(Batch *batch, PendingRing *ring, const Reference *reference, int flags)
{
	Touch *touch = MemoryContextAlloc(TopTransactionContext, touch_size(reference));

	touch->ring = ring;
	touch->called_at = reference->touched_at;
	touch->flags = flags;
	touch->keep = false;
	touch->id_len = reference->id.len;
	touch->name_len = (int16) (reference->name.data ? (int) reference->name.len : -1);
	memcpy(touch->text, reference->id.data, reference->id.len);
	if (reference->name.data)
		memcpy(touch->text + touch->id_len, reference->name.data, reference->name.len);
	ring->ntouches++;
	batch->bytes += touch_size(reference);
	return touch;
}

static void
drop_touch(Batch *batch, Touch *touch)
{
	Reference reference = touch_reference(touch);

	dlist_delete(&touch->batch_link);
	dlist_delete(&touch->ring_link);
	touch->ring->ntouches--;
	batch->bytes -= touch_size(&reference);
	pfree(touch);
}

static Touch *
oldest_touch(PendingRing *ring)
{
	return dlist_head_element(Touch, ring_link, &ring->touches);
}

static PendingRing *
oldest_ring(Batch *batch)
{
	return dlist_head_element(PendingRing, link, &batch->rings);
}

static void
drop_ring(Batch *batch, PendingRing *ring)
{
	while (ring->ntouches > 0)
		drop_touch(batch, oldest_touch(ring));
	dlist_delete(&ring->link);
	name_map_remove(&batch->by_name, &ring->name);
	batch->nrings--;
	batch->bytes -= sizeof(PendingRing) + ring->name.bytes.len;
	pfree(ring);
}

static void
replay_ring(Replay *replay, PendingRing *ring)
{
	dlist_iter iter;

	dlist_foreach (iter, &ring->touches)
	{
		Touch *touch = dlist_container(Touch, ring_link, iter.cur);
		Reference reference = touch_reference(touch);

		replay_touch(replay, &reference, touch->flags, touch);
	}
}

/* Leaves one touch for each id that the ring will keep. */
static void
compact(Batch *batch, PendingRing *ring)
{
	Replay *replay = replay_create(ring->ntouches);
	dlist_mutable_iter iter;

	replay_ring(replay, ring);
	dlist_foreach_modify (iter, &replay->slots)
	{
		ReplaySlot *slot = dlist_container(ReplaySlot, link, iter.cur);
		Touch *touch = slot->last_touch;

		if (touch->name_len < 0 && slot->reference.name.data != NULL)
		{
			Touch *named = make_touch(batch, ring, &slot->reference, 0);

			dlist_insert_after(&touch->batch_link, &named->batch_link);
			dlist_insert_after(&touch->ring_link, &named->ring_link);
			touch = named;
		}
		touch->keep = true;

		/* In their new order, one could push out a later one, and lose its name. */
		touch->flags = (slot->name_is_final ? TOUCH_SETS_NAME : 0) |
					   (dlist_has_next(&replay->slots, iter.cur) ? TOUCH_NO_TRIM : 0);
	}
	pfree(replay);

	dlist_foreach_modify (iter, &ring->touches)
	{
		Touch *touch = dlist_container(Touch, ring_link, iter.cur);

		if (touch->keep)
			touch->keep = false;
		else
			drop_touch(batch, touch);
	}
}

static void
add_touch(Batch *batch, const HashedName *name, const Reference *reference, int flags)
{
	PendingRing *ring = name_map_find(batch->by_name, name);
	Touch *touch;

	if (ring == NULL)
	{
		ring = named_alloc(TopTransactionContext, sizeof(PendingRing), name);
		dlist_init(&ring->touches);
		name_map_add(&batch->by_name, TopTransactionContext, &ring->name);
		batch->nrings++;
		batch->bytes += sizeof(PendingRing) + name->bytes.len;
	}
	else
		dlist_delete(&ring->link);
	dlist_push_tail(&batch->rings, &ring->link);

	touch = make_touch(batch, ring, reference, flags);
	dlist_push_tail(&batch->touches, &touch->batch_link);
	dlist_push_tail(&ring->touches, &touch->ring_link);

	if (ring->ntouches > COMPACTION_THRESHOLD)
		compact(batch, ring);
	while (batch->nrings > ring_max_actors || batch->bytes > MAX_BATCH_BYTES)
	{
		if (batch->nrings > 1)
			drop_ring(batch, oldest_ring(batch));
		else
			drop_touch(batch, oldest_touch(ring));
	}
}

static void
empty_batch(Batch *batch)
{
	while (batch->nrings > 0)
		drop_ring(batch, oldest_ring(batch));
}

static void
commit_batch(TxnAction *action)
{
	Batch *batch = (Batch *) action;
	dlist_iter iter;

	dlist_foreach (iter, &batch->touches)
	{
		Touch *touch = dlist_container(Touch, batch_link, iter.cur);
		Reference reference = touch_reference(touch);

		ring_apply(&touch->ring->name, &reference, touch->flags);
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

/* Done here because it allocates, which a subtransaction's commit must not. */
static void
merge_released_batches(void)
{
	Batch *batch;

	while ((batch = newest_batch) != NULL && batch->older != NULL &&
		   batch->older->action.subxid == batch->action.subxid)
	{
		dlist_iter iter;

		dlist_foreach (iter, &batch->touches)
		{
			Touch *touch = dlist_container(Touch, batch_link, iter.cur);
			Reference reference = touch_reference(touch);

			add_touch(batch->older, &touch->ring->name, &reference, touch->flags);
		}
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
		newest_batch->action.subxid != GetCurrentSubTransactionId())
	{
		Batch *batch = MemoryContextAllocZero(TopTransactionContext, sizeof(Batch));

		dlist_init(&batch->rings);
		dlist_init(&batch->touches);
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

	add_touch(batch, ring, &reference, 0);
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

		if (ring != NULL)
		{
			pending = lcons(ring, pending);
			ntouches += ring->ntouches;
		}
	}
	if (pending == NIL)
		return committed;

	replay = replay_create(ntouches);
	for (int i = committed.count - 1; i >= 0; i--)
		replay_touch(replay, &committed.items[i], 0, NULL);
	foreach (cell, pending)
		replay_ring(replay, lfirst(cell));
	return replay_result(replay);
}

/* Drops the pending touches of one id, or with NO_BYTES of all. */
static void
drop_pending(const HashedName *name, Bytes id)
{
	for (Batch *batch = newest_batch; batch != NULL; batch = batch->older)
	{
		PendingRing *ring = name_map_find(batch->by_name, name);
		dlist_mutable_iter iter;

		if (ring == NULL)
			continue;
		dlist_foreach_modify (iter, &ring->touches)
		{
			Touch *touch = dlist_container(Touch, ring_link, iter.cur);

			if (id.data == NULL || bytes_equal(touch_reference(touch).id, id))
				drop_touch(batch, touch);
		}
		if (ring->ntouches == 0)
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
		empty_batch(batch);
}
