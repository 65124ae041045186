/*
 * key.h
 *	  Idempotency keys in shared memory, over their receipts.
 */
#ifndef MORPHREG_KEY_H
#define MORPHREG_KEY_H

#include "utils/uuid.h"

#include "core/durable/claim.h"
#include "core/store/eviction.h"
#include "idempotency/idempotency.h"

#define KEY_BLOCK_SIZE 176
#define KIND_KEY 0
#define DURABLE_KEYS "durable idempotency keys"
#define MAX_KEYS_SETTING "morphreg.idem_max_keys"

/*
 * A key is known by the first half of a SHA-256, which fits in its ticket.  So the
 * ticket finds its key again after a crash, or on another server.
 */
typedef pg_uuid_t KeyDigest;

/* What a ticket's text encodes. */
typedef struct KeyTicket
{
	KeyDigest digest;
	uint8 secret[15];
} KeyTicket;

/* Versions of one key share the blobs that they have in common. */
typedef struct KeyVersion
{
	KeyStatus status;
	Blob labels; /* packed */
	Blob answer;
} KeyVersion;

/*
 * Named by its digest.  While claimed it has no timer and is in no queue, and only
 * the claimant changes it.
 */
typedef struct Key
{
	Entry entry;
	KeyVersion public; /* what other transactions see */
	Timer timer;
	QueueNode eviction;
	Claim claim;
	bool receipt_is_current; /* the receipt says everything that memory does */
	bool may_have_row;		 /* even an expired one */
} Key;

/* One call's hold on a key, which may be in memory, in a receipt, or nowhere. */
typedef struct KeyRef
{
	HashedName name;
	Partition *part;

	/* Valid while locked. */
	Key *key;			/* NULL if it is not in memory */
	KeyVersion version; /* as this transaction sees it; blobs only with key */

	/* The last reading of the table. */
	bool probed;
	bool has_row;
	uint32 removals;
	KeyInfo receipt;
	Bytes receipt_labels; /* packed ahead, so that installing need not allocate */
} KeyRef;

/* What a change makes of a key. */
typedef struct Revision
{
	KeyStatus status;
	Duration period; /* if not 0, the deadline is this long after the commit */
	Bytes labels;	 /* packed; given only by a new attempt */
	bool sets_answer;
	Bytes answer;
} Revision;

#define NUM_EXPIRY_SLOTS 1024

typedef struct IdemShared
{
	pg_atomic_uint64 last_warning_at;

	/* When a receipt next expires, by a hash of the database; see launcher.c. */
	pg_atomic_uint64 next_expiry[NUM_EXPIRY_SLOTS];
} IdemShared;

static inline uint64
key_channel(uint64 name_hash)
{
	/* As much of it as a record keeps: a key need not have one to be waited for. */
	return (uint32) name_hash;
}

static inline bool
key_is_others(const KeyRef *ref)
{
	return ref->key != NULL && claimed_by_other(&ref->key->claim);
}

extern int idem_max_keys;
extern double idem_ttl;
extern double idem_lease;

/* Worth asking before a large value is copied for nothing. */
static inline bool
key_is_over_limit(const KeyRef *ref)
{
	return ref->key == NULL && store_population(&idem_store) >= idem_max_keys;
}

/* digest.c */
extern KeyDigest key_digest(Bytes namespace, Bytes key);
extern void hash_ticket(const KeyTicket *ticket, uint8 hash[TICKET_HASH_BYTES]);

/* key.c */
extern void key_ref_init(KeyRef *ref, Scope scope, const KeyDigest *digest);
extern void key_lock(KeyRef *ref);
extern void key_read(KeyRef *ref, KeyInfo *info);
extern void key_copy(Arena *arena, const KeyVersion *version, KeyInfo *info);
extern bool key_install(KeyRef *ref);
extern void key_schedule(Partition *part, Key *key);
extern void key_unschedule(Partition *part, Key *key);
extern void key_destroy(Partition *part, Key *key);
extern void key_timer_fired(Partition *part, TimerKind kind, Timer *timer);
extern void unlock_and_make_room(const KeyRef *ref, size_t needed);
extern void key_purge(Partition *part, Entry *entry, void *purge);
extern void abandon(KeyStatus *status, Cause cause, TimestampTz when);

/* draft.c */
extern const KeyVersion *own_version(const HashedName *name);
extern bool key_revise_and_unlock(KeyRef *ref, Claim claim, const Revision *revision,
								  KeyInfo *result);

#endif
