/*
 * proof.c
 *	  Roots, inclusion proofs and consistency proofs, as in RFC 6962, section 2.1.
 *
 * A range is the records after "before", up to "last".  Whatever a proof needs of
 * pruned records is one of their peaks, so long as its subject is not among them.
 */
#include "postgres.h"

#include "port/pg_bitutils.h"

#include "chain/proof.h"
#include "chain/records.h"
#include "chain/tree.h"
#include "core/pg/args.h"

const char *
proof_subject_name(ProofKind kind)
{
	return kind == PROOF_INCLUSION ? "seq" : "old_size";
}

/* Where the left subtree ends: at the largest power of two that leaves a right one. */
static int64
split_range(int64 before, int64 last)
{
	return before + (int64) pg_prevpower2_64(last - before - 1);
}

/* NOLINTBEGIN(misc-no-recursion): a tree has at most 63 levels */

static TreeHash
range_hash(Tree *tree, int64 before, int64 last)
{
	int64 width = last - before;
	TreeHash hash;

	if (pg_popcount64(width) > 1)
	{
		int64 middle = split_range(before, last);

		return merkle_parent(range_hash(tree, before, middle),
							 range_hash(tree, middle, last));
	}
	if (!tree_node(tree, pg_leftmost_one_pos64(width), last, &hash))
		ereport(ERROR,
				(errcode(ERRCODE_DATA_CORRUPTED),
				 errmsg("a record from %lld to %lld is missing or damaged",
						(long long) before + 1, (long long) last),
				 errhint("Run morphreg.chain_verify(), and restore the record from "
						 "a backup.")));
	return hash;
}

/*
 * Both kinds of path are the siblings on the way down to the subject, lowest first.
 * Inclusion goes down to the leaf.  Consistency stops at the older tree's last peak,
 * and begins with that, unless it is the older root.  Returns the range's hash.
 */
static TreeHash
descend(Tree *tree, Proof *proof, int64 before, int64 last)
{
	TreeHash left;
	TreeHash right;
	int64 middle;

	if (proof->kind == PROOF_INCLUSION ? last - before == 1 : last == proof->subject)
	{
		TreeHash hash = range_hash(tree, before, last);

		if (proof->kind == PROOF_CONSISTENCY && before > 0)
			proof->path[proof->length++] = hash;
		return hash;
	}

	middle = split_range(before, last);
	if (proof->subject <= middle)
	{
		left = descend(tree, proof, before, middle);
		right = proof->path[proof->length++] = range_hash(tree, middle, last);
	}
	else
	{
		right = descend(tree, proof, middle, last);
		left = proof->path[proof->length++] = range_hash(tree, before, middle);
	}
	return merkle_parent(left, right);
}

/* NOLINTEND(misc-no-recursion) */

static void
check_range(const char *name, int64 value, int64 least, int64 most)
{
	if (value >= least && value <= most)
		return;
	reject_argument(name,
					value > 0 && value < least ? "lies among the pruned records"
											   : "is out of range",
					least > most ? "Pass a larger size."
								 : psprintf("Pass a number from %lld to %lld.",
											(long long) least, (long long) most));
}

/* False if the chain is empty. */
bool
proof_make(Proof *proof, const Chain *chain, Snapshot snapshot)
{
	int64 head;
	int64 least_size;
	Tree tree;

	tree_open(&tree, chain, snapshot, AccessShareLock);
	head = records_find_head(&tree.records, 0, 0).seq;
	least_size = Max(tree.pruned.size, 1);
	if (head > 0)
	{
		if (proof->at_head)
			proof->size = head;
		check_range("size", proof->size, least_size, head);
		if (proof->kind != PROOF_ROOT)
			check_range(proof_subject_name(proof->kind), proof->subject,
						proof->kind == PROOF_INCLUSION ? tree.pruned.size + 1
													   : least_size,
						proof->size);
		proof->root = proof->kind == PROOF_ROOT ? range_hash(&tree, 0, proof->size)
												: descend(&tree, proof, 0, proof->size);
	}
	tree_close(&tree);
	return head > 0;
}
