/*
 * claim.h
 *	  One writing transaction at a time for a record, as with a row lock.
 */
#ifndef MORPHREG_CLAIM_H
#define MORPHREG_CLAIM_H

#include "core/store/partition.h"

/* A zeroed claim is nobody's. */
typedef struct Claim
{
	int32 backend;
	LocalTransactionId lxid;
	SubTransactionId subxid;
} Claim;

#define NO_CLAIM ((Claim){0, InvalidLocalTransactionId, InvalidSubTransactionId})

static inline bool
is_claimed(const Claim *claim)
{
	return claim->lxid != InvalidLocalTransactionId;
}

static inline bool
claimed_by_me(const Claim *claim)
{
	return is_claimed(claim) && claim->backend == compat_my_backend();
}

static inline bool
claimed_by_other(const Claim *claim)
{
	return is_claimed(claim) && claim->backend != compat_my_backend();
}

static inline bool
claims_equal(const Claim *a, const Claim *b)
{
	return a->backend == b->backend && a->lxid == b->lxid && a->subxid == b->subxid;
}

extern void claim_init(void);
extern Claim prepare_claim(void);
extern void unlock_and_await_claim(Partition *part, Claim claim, Claim *awaited);

#endif
