/*
 * minheap.h
 *	  The server's pairing heap, ordered by an int64 and fit for shared memory, where
 *	  the comparator's address cannot be stored.
 */
#ifndef MORPHREG_MINHEAP_H
#define MORPHREG_MINHEAP_H

#include "lib/pairingheap.h"

/* The record that has this field at this address. */
#define record_of(type, field, pointer)                                                \
	((type *) ((char *) (pointer) -offsetof(type, field)))

typedef struct MinHeapNode
{
	pairingheap_node links;
	int64 key;
} MinHeapNode;

typedef struct MinHeap
{
	MinHeapNode *least; /* NULL when empty */
} MinHeap;

static inline int
minheap_compare(const pairingheap_node *a, const pairingheap_node *b, void *arg)
{
	int64 left = ((const MinHeapNode *) a)->key;
	int64 right = ((const MinHeapNode *) b)->key;

	return (left < right) - (left > right);
}

static inline void
minheap_add(MinHeap *heap, MinHeapNode *node, int64 key)
{
	pairingheap view = {minheap_compare, NULL, (pairingheap_node *) heap->least};

	node->key = key;
	pairingheap_add(&view, &node->links);
	heap->least = (MinHeapNode *) view.ph_root;
}

/*
 * For a node that comes after the parent.  The heap would hang every later node on its
 * root, and sort them all in one go when that leaves.
 */
static inline void
heap_add_below(pairingheap_node *parent, pairingheap_node *node)
{
	pairingheap_node *sibling = parent->first_child;

	*node = (pairingheap_node){.next_sibling = sibling, .prev_or_parent = parent};
	if (sibling != NULL)
		sibling->prev_or_parent = node;
	parent->first_child = node;
}

static inline void
minheap_remove(MinHeap *heap, MinHeapNode *node)
{
	pairingheap view = {minheap_compare, NULL, (pairingheap_node *) heap->least};

	pairingheap_remove(&view, &node->links);
	heap->least = (MinHeapNode *) view.ph_root;
}

#endif
