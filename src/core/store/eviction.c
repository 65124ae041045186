/*
 * eviction.c
 *	  Eviction order: first in, first out, across all of a store's partitions.
 *
 * Each partition keeps its own list, so that pushing shares nothing.  Stamps from
 * the clock say which list has the oldest head.
 */
#include "postgres.h"

#include "core/store/eviction.h"

/* Leaves room to order one backend's pushes within a microsecond. */
#define STAMPS_PER_USEC 32

static pg_atomic_uint64 *
bound_of(Store *store, int queue, int partition)
{
	return &store->shared->queue_bounds[queue][partition];
}

static int64
next_stamp(TimestampTz now)
{
	static TimestampTz last_time = 0;
	static int tick = 0;

	tick = now == last_time ? Min(tick + 1, STAMPS_PER_USEC - 1) : 0;
	last_time = now;
	return now * STAMPS_PER_USEC + tick;
}

/*
 * Makes the node its partition's newest, taking it out of any queue that it was in.
 * as_of is the present, or the time of the timer that is firing.
 */
void
queue_push(Partition *part, int queue, QueueNode *node, TimestampTz as_of)
{
	pg_atomic_uint64 *bound = bound_of(store_of(part), queue, part->number);

	queue_remove(node);
	node->stamp = next_stamp(as_of);
	dlist_push_tail(&part->queues[queue], &node->link);
	if (node->stamp < (int64) pg_atomic_read_u64(bound))
		pg_atomic_write_u64(bound, node->stamp);
}

void
queue_remove(QueueNode *node)
{
	if (!is_queued(node))
		return;
	dlist_delete(&node->link);
	node->link.next = NULL;
}

/* Returns the oldest node with its partition locked, or NULL with nothing locked. */
QueueNode *
queue_lock_oldest(Store *store, int queue, Partition **part)
{
	for (;;)
	{
		int oldest = -1;
		int64 least = NEVER;
		int64 runner_up = NEVER;
		dlist_head *list;
		QueueNode *head = NULL;

		for (int i = 0; i < NUM_PARTITIONS; i++)
		{
			int64 bound = (int64) pg_atomic_read_u64(bound_of(store, queue, i));

			runner_up = Min(runner_up, Max(bound, least));
			if (bound < least)
			{
				least = bound;
				oldest = i;
			}
		}
		if (oldest < 0)
			return NULL;

		*part = partition_lock(store_partition(store, oldest));
		list = &(*part)->queues[queue];
		if (!dlist_is_empty(list))
			head = dlist_head_element(QueueNode, link, list);
		if (head != NULL && head->stamp <= runner_up)
			return head;

		/* The bound was stale. */
		pg_atomic_write_u64(bound_of(store, queue, oldest), head ? head->stamp : NEVER);
		partition_unlock(*part);
	}
}

/*
 * The same, but returns the node's record, and passes over the one that needs the
 * room.
 */
void *
queue_lock_victim(Store *store, int queue, size_t node_offset, const HashedName *spared,
				  Partition **part)
{
	for (int tries = 0; tries < 2; tries++)
	{
		QueueNode *node = queue_lock_oldest(store, queue, part);

		if (node == NULL)
			break;
		if ((char *) node - node_offset != entry_find(*part, spared))
			return (char *) node - node_offset;
		queue_push(*part, queue, node, (*part)->now);
		partition_unlock(*part);
	}
	return NULL;
}
