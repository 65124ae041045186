/*
 * shard.c
 *	  Buckets do not move between primaries.  A purge forgets them.
 */
#include "postgres.h"

#include "core/shard/move.h"
#include "primitives.h"
#include "rate/rate.h"

static Bytes
key_of(Partition *part, void *bucket, Scope scope)
{
	return entry_copy_name(part, bucket);
}

static void
purge_buckets(Move *move)
{
	forget_foreign(move, &(Forgetter){&rate_store, KIND_BUCKET, key_of, rate_forget});
}

void
rate_shard_init(void)
{
	static const Mover mover = {.primitive = "rate", .purge = purge_buckets};

	mover_register(&mover);
}
