/*
 * walk.h
 *	  Going through many records without holding a lock for long.
 */
#ifndef MORPHREG_WALK_H
#define MORPHREG_WALK_H

#include "core/store/partition.h"

/*
 * Called with the partition locked, for a list's node or a table's item.  It may remove
 * any records.  False ends the walk.
 */
typedef bool (*VisitFunction)(Partition *part, void *item, void *arg);

typedef struct Walker
{
	VisitFunction visit;
	void *arg;
	void (*unlocked)(void *arg); /* called now and then with no lock held, or NULL */
} Walker;

/* Under a bucket's spinlock: the item's partition, or -1 to pass it over. */
typedef int (*ItemFilter)(const void *item, const void *arg);

extern void walk_init(void);
extern void walk_list(Partition *part, dlist_head *list, Walker walker);
extern void walk_buckets(Store *store, const Buckets *buckets, ItemFilter filter,
						 const void *filter_arg, bool marked_only, Walker walker);
extern void walks_skip(Partition *part, dlist_node *node);

/* Instead of dlist_delete(), for any list that is walked. */
static inline void
walked_list_delete(Partition *part, dlist_node *node)
{
	AssertLocked(part);
	if (unlikely(!dlist_is_empty(&part->walks)))
		walks_skip(part, node);
	dlist_delete(node);
}

#endif
