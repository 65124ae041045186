/*
 * rate.h
 *	  Rate limits: a bucket of units for each key, which refills evenly.
 */
#ifndef MORPHREG_RATE_H
#define MORPHREG_RATE_H

#include "core/store/entry.h"
#include "rate/level.h"

enum
{
	KIND_BUCKET
};

extern Store rate_store;

/* Both set *after to the level that the call leaves. */
extern Verdict rate_take(const HashedName *key, const RateLimit *limit, int64 cost,
						 Duration max_delay, Level *after);
extern void rate_adjust(const HashedName *key, const RateLimit *limit, int64 cost,
						Level *after);

extern Level rate_level(Partition *part, const Entry *entry);
extern void rate_forget(Partition *part, void *bucket);

#endif
