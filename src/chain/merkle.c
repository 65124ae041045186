/*
 * merkle.c
 *	  The hashing of RFC 6962.
 */
#include "postgres.h"

#include "chain/merkle.h"

#define LEAF_TAG 0
#define PARENT_TAG 1

static TreeHash
merkle_leaf(Bytes record_hash)
{
	uint8 input[1 + CHAIN_HASH_BYTES] = {LEAF_TAG};
	TreeHash leaf;

	Assert(record_hash.len == CHAIN_HASH_BYTES);
	memcpy(input + 1, record_hash.data, CHAIN_HASH_BYTES);
	sha256_digest(bytes_of(input, sizeof(input)), leaf.bytes);
	return leaf;
}

TreeHash
merkle_parent(TreeHash left, TreeHash right)
{
	uint8 input[1 + 2 * CHAIN_HASH_BYTES] = {PARENT_TAG};
	TreeHash parent;

	memcpy(input + 1, left.bytes, CHAIN_HASH_BYTES);
	memcpy(input + 1 + CHAIN_HASH_BYTES, right.bytes, CHAIN_HASH_BYTES);
	sha256_digest(bytes_of(input, sizeof(input)), parent.bytes);
	return parent;
}

/* Gives the nodes that end at this record, from its leaf up, and returns how many. */
int
peaks_add(Peaks *peaks, Bytes record_hash, TreeHash completed[TREE_LEVELS])
{
	int level = 0;

	completed[0] = merkle_leaf(record_hash);
	for (; (peaks->size >> level) & 1; level++)
		completed[level + 1] =
			merkle_parent(peaks->hashes[--peaks->count], completed[level]);
	peaks->hashes[peaks->count++] = completed[level];
	peaks->size++;
	return level + 1;
}
