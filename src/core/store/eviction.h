/*
 * eviction.h
 *	  Eviction order: first in, first out, across all of a store's partitions.
 */
#ifndef MORPHREG_EVICTION_H
#define MORPHREG_EVICTION_H

#include "core/store/entry.h"

/* A zeroed node is in no queue. */
typedef struct QueueNode
{
	dlist_node link;
	int64 stamp;
} QueueNode;

static inline bool
is_queued(const QueueNode *node)
{
	return node->link.next != NULL;
}

extern void queue_push(Partition *part, int queue, QueueNode *node, TimestampTz as_of);
extern void queue_remove(QueueNode *node);
extern QueueNode *queue_lock_oldest(Store *store, int queue, Partition **part);
extern void *queue_lock_victim(Store *store, int queue, size_t node_offset,
							   const HashedName *spared, Partition **part);

#endif
