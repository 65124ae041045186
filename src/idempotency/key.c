/*
 * key.c
 *	  Idempotency keys in shared memory: finding, expiring and evicting them.
 *
 * A key in memory is the truth, and its receipt is not read.  A key that is not in
 * memory is whatever its receipt says, and comes back into memory to be changed.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "core/store/timer.h"
#include "core/store/wait.h"
#include "idempotency/key.h"
#include "idempotency/receipt.h"

StaticAssertDecl(sizeof(Key) + sizeof(KeyDigest) <= KEY_BLOCK_SIZE,
				 "a key and its name must fit in a block");

/* For the record itself, and the unused ends of blocks. */
#define SLACK_BYTES (3 * KEY_BLOCK_SIZE)

/* Eviction queues, in the order in which they are emptied. */
enum
{
	QUEUE_RECEIPTED,
	QUEUE_MEMORY_ONLY
};

void
abandon(KeyStatus *status, Cause cause, TimestampTz when)
{
	status->phase = PHASE_ABANDONED;
	status->cause = cause;
	status->deadline = when + status->ttl;
}

/* What time alone does to a key.  A receipt need not be rewritten for it. */
static void
age(KeyStatus *status, TimestampTz now)
{
	if (status->phase == PHASE_IN_FLIGHT && status->deadline <= now)
		abandon(status, CAUSE_LEASE, status->deadline);
	if (status->deadline <= now)
		status->phase = PHASE_UNKNOWN;
}

/* The digest must outlive the reference. */
void
key_ref_init(KeyRef *ref, Scope scope, const KeyDigest *digest)
{
	ref->name = make_name(KIND_KEY, scope, bytes_of(digest, sizeof(KeyDigest)));
	ref->part = partition_for(&idem_store, &ref->name);
	ref->probed = false;
}

/* Locks the key's partition, and finds out what this transaction sees of it. */
void
key_lock(KeyRef *ref)
{
	for (;;)
	{
		uint32 removals = entry_removals(partition_lock(ref->part), &ref->name);

		ref->key = entry_find(ref->part, &ref->name);
		if (ref->key != NULL)
		{
			ref->version = claimed_by_me(&ref->key->claim) ? *own_version(&ref->name)
														   : ref->key->public;
			return;
		}
		if (ref->probed && ref->removals == removals)
			break;
		partition_unlock(ref->part);

		CHECK_FOR_INTERRUPTS();
		ref->has_row =
			receipt_read((const KeyDigest *) ref->name.bytes.data, &ref->receipt);
		if (ref->has_row)
			ref->receipt_labels = bytes_pack(ref->receipt.labels, NUM_LABELS);
		ref->removals = removals;
		ref->probed = true;
	}

	ref->version = (KeyVersion){0};
	if (ref->has_row)
	{
		ref->version.status = ref->receipt.status;
		age(&ref->version.status, ref->part->now);
	}
}

void
key_copy(Arena *arena, const KeyVersion *version, KeyInfo *info)
{
	info->status = version->status;
	bytes_unpack(blob_copy(arena, version->labels), info->labels, NUM_LABELS);
	info->answer = blob_copy(arena, version->answer);
}

/* For a locked key that is known. */
void
key_read(KeyRef *ref, KeyInfo *info)
{
	if (ref->key != NULL)
		key_copy(ref->part->arena, &ref->version, info);
	else
	{
		*info = ref->receipt;
		info->status = ref->version.status;
	}
}

static Key *
create_record(const KeyRef *ref)
{
	Key *key;

	if (!store_grow(&idem_store, idem_max_keys))
		return NULL;
	key = entry_create(ref->part, &ref->name, sizeof(Key));
	if (key == NULL)
		store_shrink(&idem_store);
	else
		store_count(&idem_store, METRIC_ENTRIES, 1);
	return key;
}

/*
 * Gives the key a record: a copy of its receipt, or an empty one for the caller to
 * fill before unlocking.  False if there is no room.  The record comes last, because
 * removing it again would make the next try read the receipt again.
 */
bool
key_install(KeyRef *ref)
{
	bool known = ref->version.status.phase != PHASE_UNKNOWN;
	Arena *arena = ref->part->arena;
	KeyVersion version = {0};

	if (key_is_over_limit(ref))
		return false;
	if (!known || (blob_store(arena, &version.labels, ref->receipt_labels) &&
				   blob_store(arena, &version.answer, ref->receipt.answer)))
		ref->key = create_record(ref);
	if (ref->key == NULL)
	{
		blob_free(arena, &version.labels);
		blob_free(arena, &version.answer);
		return false;
	}

	ref->key->may_have_row = ref->has_row;
	if (known)
	{
		version.status = ref->version.status;
		ref->key->public = version;
		ref->key->receipt_is_current = true;
		key_schedule(ref->part, ref->key);
	}
	ref->version = version;
	return true;
}

static int64
key_blocks(const Partition *part, const Key *key)
{
	return 1 + blob_blocks(part->arena, key->public.labels) +
		   blob_blocks(part->arena, key->public.answer);
}

static void
count_evictable(const Partition *part, const Key *key, int64 change)
{
	store_count(&idem_store, METRIC_EVICTABLE_KEYS, change);
	store_count(&idem_store, METRIC_EVICTABLE_BLOCKS, change * key_blocks(part, key));
}

static void
schedule_as_of(Partition *part, Key *key, TimestampTz when)
{
	key_unschedule(part, key);
	timer_arm(part, TIMER_DEADLINE, &key->timer, key->public.status.deadline);
	if (!key->receipt_is_current && key->public.status.phase == PHASE_IN_FLIGHT)
		return;
	queue_push(part, key->receipt_is_current ? QUEUE_RECEIPTED : QUEUE_MEMORY_ONLY,
			   &key->eviction, when);
	count_evictable(part, key, 1);
}

/* Exposes an unclaimed key to time and to eviction. */
void
key_schedule(Partition *part, Key *key)
{
	schedule_as_of(part, key, part->now);
}

void
key_unschedule(Partition *part, Key *key)
{
	timer_disarm(part, TIMER_DEADLINE, &key->timer);
	if (is_queued(&key->eviction))
		count_evictable(part, key, -1);
	queue_remove(&key->eviction);
}

void
key_destroy(Partition *part, Key *key)
{
	wake_waiters(part, key_channel(key->entry.hash));
	key_unschedule(part, key);
	blob_free(part->arena, &key->public.labels);
	blob_free(part->arena, &key->public.answer);
	entry_destroy(part, &key->entry);
	store_shrink(&idem_store);
	store_count(&idem_store, METRIC_ENTRIES, -1);
}

void
key_timer_fired(Partition *part, TimerKind kind, Timer *timer)
{
	Key *key = record_of(Key, timer, timer);
	TimestampTz due = key->public.status.deadline;

	age(&key->public.status, part->now);
	if (key->public.status.phase == PHASE_UNKNOWN)
		key_destroy(part, key);
	else
		schedule_as_of(part, key, due);
}

/* At once, then at most once a second in the whole cluster. */
static void
warn_of_eviction(Scope scope, Bytes packed_labels)
{
	IdemShared *shared = idem_store.shared->extra;
	uint64 last = pg_atomic_read_u64(&shared->last_warning_at);
	TimestampTz now = GetCurrentTimestamp();
	Bytes labels[NUM_LABELS];
	int64 total;

	if ((uint64) now - last < USECS_PER_SEC ||
		!pg_atomic_compare_exchange_u64(&shared->last_warning_at, &last, now))
		return;

	total = store_metric(&idem_store, METRIC_EVICTED);
	bytes_unpack(packed_labels, labels, NUM_LABELS);
	ereport(
		WARNING,
		(errcode(ERRCODE_WARNING),
		 errmsg("morphreg has evicted %lld idempotency key(s) before their time",
				(long long) total),
		 errdetail("A repeat of such a key runs its work again."),
		 errdetail_log("The latest is key \"%s\" in namespace \"%s\" of database %u.",
					   bytes_to_cstring(labels[LABEL_KEY]),
					   bytes_to_cstring(labels[LABEL_NAMESPACE]), (Oid) (scope >> 32)),
		 errhint("Raise \"morphreg.idem_max_keys\" or \"morphreg.idem_memory\", or use "
				 "durable keys.")));
}

static bool
evict_from(int queue, const KeyRef *ref)
{
	Partition *part;
	Key *key = queue_lock_victim(&idem_store, queue, offsetof(Key, eviction),
								 &ref->name, &part);
	Bytes labels = NO_BYTES;
	Scope scope;

	if (key == NULL)
		return false;
	scope = key->entry.space;
	if (queue == QUEUE_MEMORY_ONLY)
		labels = blob_copy(part->arena, key->public.labels);
	key_destroy(part, key);
	partition_unlock(part);

	if (queue == QUEUE_MEMORY_ONLY)
	{
		store_count(&idem_store, METRIC_EVICTED, 1);
		warn_of_eviction(scope, labels);
	}
	return true;
}

/* A call that must fail anyway is not worth anyone's key. */
static void
check_eviction_can_help(const KeyRef *ref, size_t needed, int64 own_blocks)
{
	int64 population = store_population(&idem_store);

	if (ref->key == NULL && population > idem_max_keys &&
		population - store_metric(&idem_store, METRIC_EVICTABLE_KEYS) >= idem_max_keys)
		report_count_limit(MAX_KEYS_SETTING, idem_max_keys);

	if (needed > KEY_BLOCK_SIZE &&
		!arena_could_hold(idem_store.shared->arena, needed + SLACK_BYTES,
						  store_metric(&idem_store, METRIC_EVICTABLE_BLOCKS) -
							  own_blocks))
		report_memory_full(&idem_store);
}

/* Returns, unlocked, if it is worth trying again to store so many bytes. */
void
unlock_and_make_room(const KeyRef *ref, size_t needed)
{
	bool queued = ref->key != NULL && is_queued(&ref->key->eviction);
	int64 own_blocks = queued ? key_blocks(ref->part, ref->key) : 0;

	partition_unlock(ref->part);
	CHECK_FOR_INTERRUPTS();
	if (store_sweep(&idem_store))
		return;
	if (ref->key == NULL && ref->version.status.phase != PHASE_UNKNOWN)
		needed += ref->receipt_labels.len + ref->receipt.answer.len;
	check_eviction_can_help(ref, needed, own_blocks);

	/* Each try copies the value, so a large one gets its room before the next. */
	while (evict_from(QUEUE_RECEIPTED, ref) || evict_from(QUEUE_MEMORY_ONLY, ref))
	{
		if (needed <= SLACK_BYTES ||
			arena_could_hold(ref->part->arena, needed - SLACK_BYTES, 0))
			return;
		CHECK_FOR_INTERRUPTS();
	}
	if (key_is_over_limit(ref))
		report_count_limit(MAX_KEYS_SETTING, idem_max_keys);
	report_memory_full(&idem_store);
}

void
key_purge(Partition *part, Entry *entry, void *purge)
{
	if (is_claimed(&((Key *) entry)->claim))
		return;
	key_destroy(part, (Key *) entry);
	((Purge *) purge)->removed++;
}
