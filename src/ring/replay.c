/*
 * replay.c
 *	  A private model of one ring, to play uncommitted touches through.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "port/pg_bitutils.h"

#include "ring/replay.h"

Replay *
replay_create(int max_touches)
{
	uint32 nbuckets = pg_nextpower2_32(max_touches + 1);
	size_t bucket_bytes = nbuckets * sizeof(void *);
	Replay *replay = palloc_extended(sizeof(Replay) + bucket_bytes +
										 max_touches * sizeof(ReplaySlot),
									 MCXT_ALLOC_HUGE);

	dlist_init(&replay->slots);
	replay->nslots = 0;
	replay->nbuckets = nbuckets;
	replay->buckets = memset(replay + 1, 0, bucket_bytes);
	replay->unused = (ReplaySlot *) (replay->buckets + nbuckets);
	return replay;
}

static ReplaySlot *
slot_for(Replay *replay, Bytes id)
{
	uint32 hash = hash_bytes((const unsigned char *) id.data, (int) id.len);
	ReplaySlot **bucket = &replay->buckets[hash & (replay->nbuckets - 1)];
	ReplaySlot *slot = *bucket;

	while (slot != NULL && !bytes_equal(slot->reference.id, id))
		slot = slot->next;
	if (slot == NULL)
	{
		slot = replay->unused++;
		*slot = (ReplaySlot){.next = *bucket, .reference.id = id};
		*bucket = slot;
	}
	return slot;
}

static void
trim(Replay *replay)
{
	for (; replay->nslots > ring_capacity; replay->nslots--)
		dlist_container(ReplaySlot, link, dlist_pop_head_node(&replay->slots))
			->in_ring = false;
}

/* What ring_apply() would do. */
void
replay_touch(Replay *replay, const Reference *touch, int flags, int64 order)
{
	ReplaySlot *slot = slot_for(replay, touch->id);

	if (slot->in_ring)
		dlist_delete(&slot->link);
	else
	{
		/* After a ringful of other ids, a committed entry for this one is gone. */
		slot->name_is_final = replay->nslots++ >= ring_capacity;
		slot->reference.name = NO_BYTES;
		slot->in_ring = true;
	}
	dlist_push_tail(&replay->slots, &slot->link);
	slot->reference.touched_at = touch->touched_at;
	slot->order = order;
	if (touch->name.data != NULL || (flags & TOUCH_SETS_NAME))
	{
		slot->reference.name = touch->name;
		slot->name_is_final = true;
	}
	if (!(flags & TOUCH_NO_TRIM))
		trim(replay);
}

/* Most recent first. */
References
replay_result(Replay *replay)
{
	References all = {0};
	dlist_iter iter;

	trim(replay);
	all.items = palloc(replay->nslots * sizeof(Reference));
	dlist_reverse_foreach (iter, &replay->slots)
		all.items[all.count++] = dlist_container(ReplaySlot, link, iter.cur)->reference;
	return all;
}
