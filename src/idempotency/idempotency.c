/*
 * idempotency.c
 *	  The life of an idempotency key.
 *
 *	unknown --begin--> in flight --complete, fail--> done, failed --ttl--> unknown
 *						 |	  ^							  ^
 *		 rollback, lease v	  | begin with retry		  | a late answer
 *						abandoned ------------------------+
 */
#include "postgres.h"

#include "access/xact.h"
#include "port/pg_bswap.h"

#include "core/settings.h"
#include "core/sha256.h"
#include "core/token.h"
#include "core/wait.h"
#include "idempotency/key.h"
#include "idempotency/sweeper.h"
#include "primitives.h"

#define DURABLE_KEYS "durable idempotency keys"

/* What a ticket's text encodes. */
typedef struct KeyTicket
{
	KeyDigest digest;
	uint8 secret[15];
} KeyTicket;

int idem_max_keys;
static double idem_ttl;
static double idem_lease;

const char *const phase_names[NUM_PHASES] = {
	[PHASE_IN_FLIGHT] = "in_flight",
	[PHASE_DONE] = "done",
	[PHASE_FAILED] = "failed",
	[PHASE_ABANDONED] = "abandoned",
};

/* The leading bytes of a SHA-256. */
static void
short_digest(Bytes input, void *result, size_t len)
{
	uint8 digest[PG_SHA256_DIGEST_LENGTH];

	sha256_digest(input, digest);
	memcpy(result, digest, len);
}

/* Receipts are stored under this, so it can never change. */
static KeyDigest
digest_of(Bytes namespace, Bytes key)
{
	KeyDigest digest;
	uint32 prefix;
	size_t len;
	char *input;

	namespace = bytes_to_utf8(namespace);
	key = bytes_to_utf8(key);
	prefix = pg_hton32(namespace.len);
	len = sizeof(prefix) + namespace.len + key.len;
	input = palloc(len);
	memcpy(input, &prefix, sizeof(prefix));
	memcpy(input + sizeof(prefix), namespace.data, namespace.len);
	memcpy(input + sizeof(prefix) + namespace.len, key.data, key.len);
	short_digest(bytes_of(input, len), &digest, sizeof(digest));
	return digest;
}

static void
hash_ticket(const KeyTicket *ticket, uint8 hash[TICKET_HASH_BYTES])
{
	short_digest(bytes_of(ticket, sizeof(KeyTicket)), hash, TICKET_HASH_BYTES);
}

static bool
is_others(const KeyRef *ref)
{
	return ref->key != NULL && claimed_by_other(&ref->key->claim);
}

/* Locks the key once no other transaction is changing it. */
static void
lock_for_change(KeyRef *ref)
{
	Claim awaited = NO_CLAIM;

	for (key_lock(ref); is_others(ref); key_lock(ref))
		unlock_and_await_claim(ref->part, ref->key->claim, &awaited);
}

/* Unlocks the key.  False means: room has been made, so lock it and decide again. */
static bool
revise_and_unlock(KeyRef *ref, Claim claim, const Revision *revision, KeyInfo *result)
{
	if (revision->status.durable && XactReadOnly)
	{
		partition_unlock(ref->part);
		require_writable(DURABLE_KEYS);
	}
	if (!key_revise(ref, claim, revision))
	{
		unlock_and_make_room(ref, revision->labels.len + revision->answer.len);
		return false;
	}
	if (result != NULL)
		key_read(ref, result);
	partition_unlock(ref->part);
	return true;
}

static Outcome
judge_repeat(const KeyRef *ref, const KeyInfo *known, Bytes fingerprint, bool retry)
{
	if (!bytes_equal(known->labels[LABEL_FINGERPRINT], fingerprint))
		return OUTCOME_MISMATCH;
	if (is_others(ref) || known->status.phase == PHASE_IN_FLIGHT)
		return OUTCOME_BUSY;
	if (known->status.phase == PHASE_ABANDONED)
		return retry ? OUTCOME_NEW : OUTCOME_ABANDONED;
	return known->status.phase == PHASE_DONE ? OUTCOME_REPLAY : OUTCOME_FAILED;
}

/* Fills in all of a new attempt but its ticket.  previous is zeroed if there is none.
 */
static void
plan_attempt(const BeginRequest *request, Bytes fingerprint, const KeyInfo *previous,
			 TimestampTz now, Revision *attempt)
{
	bool first = previous->status.phase == PHASE_UNKNOWN;
	Bytes labels[NUM_LABELS] = {
		[LABEL_FINGERPRINT] = fingerprint,
		[LABEL_NAMESPACE] = request->namespace,
		[LABEL_KEY] = request->key,
		[LABEL_KIND] =
			request->kind.data ? request->kind : previous->labels[LABEL_KIND],
		[LABEL_CORRELATION] = request->correlation,
	};

	attempt->labels = bytes_pack(labels, NUM_LABELS);
	attempt->sets_answer = true;
	attempt->period = request->lease ? request->lease : setting_duration(idem_lease);
	attempt->status.phase = PHASE_IN_FLIGHT;
	attempt->status.attempt = previous->status.attempt + 1;
	attempt->status.durable = first ? request->durable : previous->status.durable;
	attempt->status.reserved_at = now;
	attempt->status.deadline = now + attempt->period;
	attempt->status.ttl = request->ttl ? request->ttl : setting_duration(idem_ttl);
}

static void
wait_for_key(KeyRef *ref, TimestampTz deadline)
{
	/* A key that is only in its receipt has no timer to end its lease. */
	if (!is_others(ref))
		deadline = Min(deadline, ref->version.status.deadline);
	unlock_and_wait(ref->part, (uint32) ref->name.hash, deadline);
}

BeginResult
idem_begin(const BeginRequest *request)
{
	TimestampTz deadline = wait_deadline(request->wait);
	KeyTicket ticket = {.digest = digest_of(request->namespace, request->key)};
	uint8 fingerprint_digest[PG_SHA256_DIGEST_LENGTH];
	Bytes fingerprint = NO_BYTES;
	Revision attempt = {0};
	BeginResult result;
	Claim claim;
	KeyRef ref;

	if (request->durable)
		require_writable(DURABLE_KEYS);
	if (request->fingerprint.data != NULL)
	{
		sha256_digest(bytes_to_utf8(request->fingerprint), fingerprint_digest);
		fingerprint = bytes_of(fingerprint_digest, sizeof(fingerprint_digest));
	}
	token_random(ticket.secret, sizeof(ticket.secret));
	hash_ticket(&ticket, attempt.status.ticket_hash);
	claim = prepare_claim();
	key_ref_init(&ref, request->scope, &ticket.digest);

	for (;;)
	{
		result = (BeginResult){.outcome = OUTCOME_NEW};
		key_lock(&ref);
		if (ref.version.status.phase != PHASE_UNKNOWN)
		{
			key_read(&ref, &result.key);
			result.outcome =
				judge_repeat(&ref, &result.key, fingerprint, request->retry);
		}

		if (result.outcome == OUTCOME_NEW)
		{
			plan_attempt(request, fingerprint, &result.key, ref.part->now, &attempt);
			if (revise_and_unlock(&ref, claim, &attempt, NULL))
				return (BeginResult){OUTCOME_NEW,
									 token_encode(&idem_store, &ticket),
									 {.status = attempt.status}};
		}
		else if (result.outcome == OUTCOME_BUSY && ref.part->now < deadline &&
				 !(ref.key != NULL && claimed_by_me(&ref.key->claim)))
			wait_for_key(&ref, deadline);
		else
			break;
	}

	/* The next repeat is served from memory, if there happens to be room. */
	if (ref.key == NULL)
		(void) key_install(&ref);
	partition_unlock(ref.part);
	if (result.outcome == OUTCOME_MISMATCH)
		result.key = (KeyInfo){0};
	return result;
}

void
count_outcome(Outcome outcome)
{
	store_count(&idem_store, METRIC_SEEN, 1);
	if (outcome == OUTCOME_BUSY)
		store_count(&idem_store, METRIC_BUSY, 1);
	else if (outcome != OUTCOME_NEW && outcome != OUTCOME_MISMATCH)
		store_count(&idem_store, METRIC_REPLAYED, 1);
}

static void
set_answer(Revision *revision, Bytes answer)
{
	revision->sets_answer = true;
	revision->answer = answer;
}

static void
conclude(Revision *revision, Phase phase, Cause cause, TimestampTz now)
{
	revision->status.phase = phase;
	revision->status.cause = cause;
	revision->period = revision->status.ttl;
	revision->status.deadline = now + revision->period;
}

/* For a key that its ticket may still answer.  False if it may not do this. */
static bool
plan_change(const Change *change, const KeyVersion *key, bool has_line, TimestampTz now,
			Revision *revision)
{
	*revision = (Revision){.status = key->status};
	switch (change->kind)
	{
		case CHANGE_COMPLETE:
		case CHANGE_FAIL:
			set_answer(revision, change->value);
			conclude(revision, change->kind == CHANGE_FAIL ? PHASE_FAILED : PHASE_DONE,
					 CAUSE_NONE, now);
			return true;
		case CHANGE_RELEASE:
			revision->status.phase = PHASE_UNKNOWN;
			return true;
		case CHANGE_RENEW:
			revision->status.deadline = now + change->lease;
			return key->status.phase == PHASE_IN_FLIGHT;
		case CHANGE_OBSERVE:
			set_answer(revision, change->value);
			return !key->status.held;
		case CHANGE_HOLD:
			revision->status.held = true;
			return true;
		case CHANGE_FINISH:
			if (change->value.data != NULL)
			{
				set_answer(revision, change->value);
				conclude(revision, PHASE_FAILED, CAUSE_NONE, now);
			}
			else if (has_line)
				conclude(revision, PHASE_DONE, CAUSE_OBSERVED, now);
			else
				conclude(revision, PHASE_FAILED, CAUSE_NO_REPLY, now);
			return !key->status.held;
	}
	pg_unreachable();
}

static bool
is_ticket_of(const KeyRef *ref, const uint8 hash[TICKET_HASH_BYTES])
{
	return ref->version.status.phase != PHASE_UNKNOWN &&
		   secrets_equal(ref->version.status.ticket_hash, hash, TICKET_HASH_BYTES);
}

/* If result is not NULL, it gets the key as the change has left it. */
ChangeResult
idem_change(Scope scope, Bytes text, const Change *change, KeyInfo *result)
{
	uint8 hash[TICKET_HASH_BYTES];
	ChangeResult refusal = CHANGE_MADE;
	KeyTicket ticket;
	Revision revision;
	Claim claim;
	KeyRef ref;

	if (!token_decode(&idem_store, text, &ticket))
		return CHANGE_LOST;
	hash_ticket(&ticket, hash);
	claim = prepare_claim();
	key_ref_init(&ref, scope, &ticket.digest);
	do
	{
		const KeyStatus *status = &ref.version.status;

		lock_for_change(&ref);
		if (!is_ticket_of(&ref, hash))
			refusal = CHANGE_LOST;
		else if (status->phase == PHASE_DONE || status->phase == PHASE_FAILED)
			refusal = CHANGE_ANSWERED;
		else if (!plan_change(change, &ref.version,
							  ref.key ? !blob_is_null(ref.version.answer)
									  : ref.receipt.answer.data != NULL,
							  ref.part->now, &revision))
			refusal = CHANGE_DECLINED;

		if (refusal != CHANGE_MADE)
		{
			partition_unlock(ref.part);
			return refusal;
		}
	} while (!revise_and_unlock(&ref, claim, &revision, result));
	return CHANGE_MADE;
}

void
report_key_lost(void)
{
	report_ticket_ended(
		"The key was answered, taken over, released or has expired. Roll "
		"back, and call idem_begin() to learn its answer.");
}

/* An error, so that a stale worker's writes cannot commit. */
void
idem_complete(Scope scope, Bytes ticket, Bytes reply)
{
	Change change = {.kind = CHANGE_COMPLETE, .value = reply};

	if (idem_change(scope, ticket, &change, NULL) != CHANGE_MADE)
		report_key_lost();
}

static bool
renew(Bytes ticket, Duration lease)
{
	Change change = {.kind = CHANGE_RENEW, .lease = lease};

	return idem_change(current_scope(), ticket, &change, NULL) == CHANGE_MADE;
}

static bool
read_key(Scope scope, const KeyDigest *digest, KeyInfo *info)
{
	KeyRef ref;
	bool known;

	key_ref_init(&ref, scope, digest);
	key_lock(&ref);
	known = ref.version.status.phase != PHASE_UNKNOWN;
	if (known)
		key_read(&ref, info);
	partition_unlock(ref.part);
	return known;
}

/* The key that this ticket was given for, unless it has been lost. */
bool
idem_peek(Scope scope, Bytes text, KeyInfo *info)
{
	uint8 hash[TICKET_HASH_BYTES];
	KeyTicket ticket;

	if (!token_decode(&idem_store, text, &ticket) ||
		!read_key(scope, &ticket.digest, info))
		return false;
	hash_ticket(&ticket, hash);
	return secrets_equal(info->status.ticket_hash, hash, TICKET_HASH_BYTES);
}

bool
idem_lookup(Scope scope, Bytes namespace, Bytes key, KeyInfo *info)
{
	KeyDigest digest = digest_of(namespace, key);

	return read_key(scope, &digest, info);
}

bool
idem_forget(Scope scope, Bytes namespace, Bytes key)
{
	KeyDigest digest = digest_of(namespace, key);
	Claim claim = prepare_claim();
	Revision revision = {0};
	KeyRef ref;

	key_ref_init(&ref, scope, &digest);
	do
	{
		lock_for_change(&ref);
		if (ref.version.status.phase == PHASE_UNKNOWN)
		{
			partition_unlock(ref.part);
			return false;
		}
		revision.status = ref.version.status;
		revision.status.phase = PHASE_UNKNOWN;
	} while (!revise_and_unlock(&ref, claim, &revision, NULL));
	return true;
}

Bytes
key_reply(const KeyInfo *info)
{
	return info->status.phase == PHASE_DONE ? info->answer : NO_BYTES;
}

Bytes
key_error(const KeyInfo *info)
{
	switch (info->status.cause)
	{
		case CAUSE_NO_REPLY:
			return bytes_of_cstring("the handler finished without a correlated reply");
		case CAUSE_ROLLBACK:
			return bytes_of_cstring(
				"the transaction that began the attempt rolled back");
		case CAUSE_LEASE:
			return bytes_of_cstring(
				"the attempt's lease ran out before it was answered");
		default:
			return info->status.phase == PHASE_FAILED ? info->answer : NO_BYTES;
	}
}

static void
init_shared(void *extra)
{
	IdemShared *shared = extra;

	pg_atomic_init_u64(&shared->last_warning_at, 0);
	for (int i = 0; i < NUM_EXPIRY_SLOTS; i++)
		pg_atomic_init_u64(&shared->next_expiry[i], NEVER);
}

static int64
evictable_bytes(void)
{
	return store_metric(&idem_store, METRIC_EVICTABLE_BLOCKS) * KEY_BLOCK_SIZE;
}

Store idem_store = {
	.name = "idempotency",
	.label = "idempotency keys",
	.budget_setting = "morphreg.idem_memory",
	.default_budget_kb = 52 * 1024,
	.block_size = KEY_BLOCK_SIZE,
	.wait_event_name = "MorphregIdempotency",
	.metric_names = {[METRIC_ENTRIES] = "entries",
					 [METRIC_SEEN] = "seen",
					 [METRIC_REPLAYED] = "replayed",
					 [METRIC_BUSY] = "busy",
					 [METRIC_EVICTED] = "evicted",
					 [METRIC_UNCORRELATED] = "uncorrelated"},
	.ticket_tag = 'i',
	.ticket_bytes = sizeof(KeyTicket),
	.extra_size = sizeof(IdemShared),
	.init_extra = init_shared,
	.evictable_bytes = evictable_bytes,
	.purge_kinds = KIND_BIT(KIND_KEY),
	.purge = key_purge,
	.timer_fired = key_timer_fired,
	.renew = renew,
};

void
idempotency_init(void)
{
	store_register(&idem_store);
	define_count_setting(MAX_KEYS_SETTING,
						 "Most idempotency keys in the cluster's memory.",
						 &idem_max_keys, 100000, INT_MAX);
	define_time_setting("morphreg.idem_ttl",
						"How long an answered or abandoned key is remembered.",
						&idem_ttl, MS_PER_HOUR);
	define_time_setting("morphreg.idem_lease",
						"How long a committed reservation may stay in flight.",
						&idem_lease, 15 * MS_PER_MINUTE);
	sweeper_init();
}
