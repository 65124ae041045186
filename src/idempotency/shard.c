/*
 * shard.c
 *	  Idempotency keys on several primaries.
 */
#include "postgres.h"

#include "idempotency/key.h"

/* For a ticket's key.  False if the key is not known here, so there is no name. */
bool
key_require_owner(Scope scope, const KeyDigest *digest)
{
	Bytes labels[NUM_LABELS];
	KeyRef ref;
	bool known;

	key_ref_init(&ref, scope, digest);
	key_lock(&ref);
	known = ref.version.status.phase != PHASE_UNKNOWN;
	if (known)
		bytes_unpack(ref.key ? blob_copy(ref.base.part->arena, ref.version.labels)
							 : ref.receipt_labels,
					 labels, NUM_LABELS);
	partition_unlock(ref.base.part);
	if (known)
		owner_insist(idem_store.name, labels[LABEL_NAMESPACE]);
	return known;
}
