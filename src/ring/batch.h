/*
 * batch.h
 *	  Where a transaction keeps its touches until it commits.
 *
 * Each subtransaction that admits has a batch.  A batch has a layer for each ring that
 * it touched, and the layer has a log of the touches.  So a ring's pending touches are
 * a stack of layers, and rolling back a savepoint takes off the top ones.
 */
#ifndef MORPHREG_BATCH_H
#define MORPHREG_BATCH_H

#include "ring/touch_log.h"

/* Compacting no fewer touches than this costs O(1) for each. */
#define COMPACTION_THRESHOLD (2 * ring_capacity + 16)

typedef struct Layer
{
	struct PendingRing *ring;
	struct Batch *batch;
	dlist_node in_ring;
	dlist_node in_batch;
	TouchLog log;
	TouchLog *summary; /* for readers: this log and all below it, compacted; or NULL */

	/* While its batch is being played. */
	MinHeapNode turn;
	Touch *next_touch;
} Layer;

typedef struct PendingRing
{
	HashedName name;
	dlist_head layers; /* oldest first; never empty */
	int nlayers;
	Forgotten *forgotten; /* ids that some layers may still have touches of; or NULL */
	Layer first_layer;	  /* most rings need no other, so this saves an allocation */
} PendingRing;

extern PendingRing *pending_ring_find(const HashedName *name);
extern void layer_drop_forgotten(Layer *layer, Bytes id);
extern void layer_free(Layer *layer);
extern int64 last_touch_order(void);

#endif
