/*
 * shard.c
 *	  Rings do not move between primaries.  A purge forgets them.
 */
#include "postgres.h"

#include "core/shard/move.h"
#include "primitives.h"
#include "ring/ring.h"

static Bytes
namespace_of(Partition *part, void *ring, Scope scope)
{
	return ring_summarize(part, ring).namespace;
}

static void
forget_ring(Partition *part, void *ring)
{
	HashedName name =
		make_name(KIND_RING, ((Entry *) ring)->space, entry_copy_name(part, ring));

	partition_unlock(part);
	ring_remove_all(&name);
	partition_lock(part);
}

static void
purge_rings(Move *move)
{
	forget_foreign(move,
				   &(Forgetter){&ring_store, KIND_RING, namespace_of, forget_ring});
}

void
ring_shard_init(void)
{
	static const Mover mover = {.primitive = "ring", .purge = purge_rings};

	mover_register(&mover);
}
