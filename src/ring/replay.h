/*
 * replay.h
 *	  A private model of one ring, to play uncommitted touches through.
 */
#ifndef MORPHREG_REPLAY_H
#define MORPHREG_REPLAY_H

#include "ring/ring.h"

typedef struct ReplaySlot
{
	dlist_node link;		 /* while it is in the ring */
	struct ReplaySlot *next; /* in its bucket */
	Reference reference;
	bool in_ring;
	bool name_is_final; /* it replaces the committed name, even if it is NULL */
	int64 order;		/* of its last touch */
} ReplaySlot;

typedef struct Replay
{
	dlist_head slots; /* oldest first */
	int nslots;
	uint32 nbuckets;
	ReplaySlot **buckets;
	ReplaySlot *unused;
} Replay;

/* One allocation, which borrows the touches' text: pfree it when done. */
extern Replay *replay_create(int max_touches);
extern void replay_touch(Replay *replay, const Reference *touch, int flags,
						 int64 order);
extern References replay_result(Replay *replay);

#endif
