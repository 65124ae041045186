/*
 * pending.c
 *	  Rings as a transaction sees them: what is committed, and its own touches on top.
 *
 * Under nested savepoints a ring may have thousands of layers, and no call here may
 * visit them all each time.  So reads leave summaries on the way up, and start from one
 * near the top; and a forgotten id is noted, and leaves each layer when that is next
 * used.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "ring/batch.h"

/* Forgetting visits no more layers than this a call, on average. */
#define LAYERS_PER_FORGET 16

/* The logs that a read has to play, newest first. */
typedef struct Reading
{
	List *layers;	/* whose own logs are played */
	TouchLog *base; /* the summary under them, or NULL */
	int ntouches;	/* in the layers */
	bool starts_empty;
} Reading;

/*
 * A summary close to the top is passed over.  It lacks the ids that were pushed out,
 * which matter again if later ones are forgotten.
 */
static Reading
plan_reading(PendingRing *ring)
{
	Reading reading = {0};
	dlist_node *node = dlist_tail_node(&ring->layers);

	for (int left = ring->nlayers; left > 0 && !reading.starts_empty; left--)
	{
		Layer *layer = dlist_container(Layer, in_ring, node);

		node = node->prev;
		layer_drop_forgotten(layer, NO_BYTES);
		if (layer->log.ntouches == 0)
			layer_free(layer);
		else if (layer->summary != NULL && reading.ntouches >= COMPACTION_THRESHOLD)
		{
			reading.base = layer->summary;
			reading.starts_empty = layer->summary->starts_empty;
			break;
		}
		else
		{
			reading.layers = lappend(reading.layers, layer);
			reading.ntouches += layer->log.ntouches;
			reading.starts_empty = layer->log.starts_empty;
		}
	}
	return reading;
}

/*
 * Plays committed ids, the base, and then layers from the oldest up to number "last".
 */
static Replay *
play_reading(const Reading *reading, References committed, int last, int ntouches)
{
	Replay *replay = replay_create(committed.count + ntouches +
								   (reading->base ? reading->base->ntouches : 0));

	for (int i = committed.count - 1; i >= 0; i--)
		replay_touch(replay, &committed.items[i], 0, 0);
	if (reading->base != NULL)
		touch_log_replay(reading->base, replay);
	for (int i = list_length(reading->layers) - 1; i >= last; i--)
		touch_log_replay(&((Layer *) list_nth(reading->layers, i))->log, replay);
	return replay;
}

/* Shortens a long reading, by summarizing its oldest layers one stretch at a time. */
static void
summarize(Reading *reading)
{
	int ntouches = 0;

	for (int i = list_length(reading->layers) - 1; i > 0; i--)
	{
		Layer *layer = list_nth(reading->layers, i);
		Replay *replay;
		TouchLog *summary;

		ntouches += layer->log.ntouches;
		if (reading->ntouches - ntouches < COMPACTION_THRESHOLD)
			break;
		if (ntouches < COMPACTION_THRESHOLD)
			continue;

		summary = MemoryContextAllocZero(TopTransactionContext, sizeof(TouchLog));
		summary->starts_empty = reading->starts_empty;
		replay = play_reading(reading, (References){0}, i, ntouches);
		touch_log_append_replay(summary, replay);
		pfree(replay);

		reading->base = layer->summary = summary;
		reading->layers = list_truncate(reading->layers, i);
		reading->ntouches -= ntouches;
		ntouches = 0;
	}
}

/* Most recent first.  The text may belong to pending touches: use it at once. */
References
ring_snapshot(const HashedName *name)
{
	References committed = ring_read(name);
	PendingRing *ring = pending_ring_find(name);
	Reading reading;

	if (ring == NULL)
		return committed;
	reading = plan_reading(ring);
	summarize(&reading);
	if (reading.starts_empty)
		committed.count = 0;
	return replay_result(play_reading(&reading, committed, 0, reading.ntouches));
}

static void
forget_pending(PendingRing *ring, Bytes id)
{
	dlist_node *node = dlist_head_node(&ring->layers);
	int nforgotten = ring->forgotten ? ring->forgotten->ncalls : 0;
	dlist_iter iter;

	if (nforgotten < ring->nlayers / LAYERS_PER_FORGET)
	{
		forgotten_add(&ring->forgotten, id, last_touch_order());
		return;
	}
	dlist_foreach (iter, &ring->layers)
		layer_drop_forgotten(dlist_container(Layer, in_ring, iter.cur), id);
	forgotten_free(&ring->forgotten);

	/* By count, since the ring may go with the last one. */
	for (int left = ring->nlayers; left > 0; left--)
	{
		Layer *layer = dlist_container(Layer, in_ring, node);

		node = node->next;
		if (layer->log.ntouches == 0)
			layer_free(layer);
	}
}

bool
ring_forget(const HashedName *name, Bytes id)
{
	PendingRing *ring;
	References seen;
	bool found = false;

	if (pending_ring_find(name) == NULL)
		return ring_remove(name, id);

	seen = ring_snapshot(name);
	for (int i = 0; i < seen.count && !found; i++)
		found = bytes_equal(seen.items[i].id, id);
	if ((ring = pending_ring_find(name)) != NULL)
		forget_pending(ring, id);
	ring_remove(name, id);
	return found;
}

int64
ring_clear(const HashedName *name)
{
	int64 count = ring_snapshot(name).count;
	PendingRing *ring;

	while ((ring = pending_ring_find(name)) != NULL)
		layer_free(dlist_tail_element(Layer, in_ring, &ring->layers));
	ring_remove_all(name);
	return count;
}
