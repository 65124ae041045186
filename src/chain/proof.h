/*
 * proof.h
 *	  Roots, inclusion proofs and consistency proofs.
 */
#ifndef MORPHREG_CHAIN_PROOF_H
#define MORPHREG_CHAIN_PROOF_H

#include "chain/merkle.h"

typedef enum ProofKind
{
	PROOF_ROOT,
	PROOF_INCLUSION,
	PROOF_CONSISTENCY
} ProofKind;

typedef struct Proof
{
	/* The question. */
	ProofKind kind;
	int64 subject; /* the record's seq, or the older tree's size */
	bool at_head;  /* then size is part of the answer */
	int64 size;

	/* The answer. */
	TreeHash root;
	int length;
	TreeHash path[TREE_LEVELS + 1];
} Proof;

extern const char *proof_subject_name(ProofKind kind);
extern bool proof_make(Proof *proof, const Chain *chain, Snapshot snapshot);

#endif
