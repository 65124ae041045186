/*
 * eviction.h
 *	  Choosing what to evict: the oldest record of the database that uses most.
 */
#ifndef MORPHREG_EVICTION_H
#define MORPHREG_EVICTION_H

#include "core/store/entry.h"

/* A zeroed node is in no queue. */
typedef struct EvictionNode
{
	dlist_node link;
	int64 stamp;
} EvictionNode;

/* Whose records may go. */
typedef enum Victims
{
	VICTIMS_ANY,	/* for records whose loss harms nobody */
	VICTIMS_LARGER, /* those of databases that use more than this one */
	VICTIMS_LARGER_OR_OWN
} Victims;

typedef struct Eviction
{
	Store *store;
	int queue;
	size_t node_offset; /* in the queue's records */
	Victims victims;
	bool by_count;			  /* what is short is the count limit, not memory */
	const HashedName *spared; /* the record that needs the room, or NULL */
} Eviction;

static inline bool
is_evictable(const EvictionNode *node)
{
	return node->link.next != NULL;
}

extern void eviction_add(Partition *part, int queue, const Entry *entry,
						 EvictionNode *node, TimestampTz as_of);
extern void eviction_remove(Partition *part, EvictionNode *node);
extern void *eviction_lock_victim(const Eviction *eviction, Partition **part);

#endif
