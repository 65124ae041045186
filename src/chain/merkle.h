/*
 * merkle.h
 *	  The hashing of RFC 6962.
 *
 * A node at level n is the hash of a perfect subtree of 2^n records, and is known by
 * its level and the seq of its last record.  A tree of any size is a row of such
 * subtrees, one for each bit of the size, largest first.  Their nodes are its peaks.
 */
#ifndef MORPHREG_CHAIN_MERKLE_H
#define MORPHREG_CHAIN_MERKLE_H

#include "chain/chain.h"

#define TREE_LEVELS 63

typedef struct TreeHash
{
	uint8 bytes[CHAIN_HASH_BYTES];
} TreeHash;

/* All that is needed of a tree to go on adding to it. */
typedef struct Peaks
{
	int64 size;
	int count;
	TreeHash hashes[TREE_LEVELS];
} Peaks;

extern TreeHash merkle_parent(TreeHash left, TreeHash right);
extern int peaks_add(Peaks *peaks, Bytes record_hash, TreeHash completed[TREE_LEVELS]);

#endif
