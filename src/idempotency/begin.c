/*
 * begin.c
 *	  Beginning an attempt, or telling a repeat what became of the last one.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "core/pg/settings.h"
#include "core/pg/sha256.h"
#include "core/store/wait.h"
#include "core/ticket/token.h"
#include "idempotency/key.h"

/* Enough for a call that only has to evict a key or two. */
#define FIRST_LOOKS 3

static Outcome
judge_repeat(const KeyRef *ref, const KeyInfo *known, Bytes fingerprint, bool retry)
{
	if (!bytes_equal(known->labels[LABEL_FINGERPRINT], fingerprint))
		return OUTCOME_MISMATCH;
	if (key_is_others(ref) || known->status.phase == PHASE_IN_FLIGHT)
		return OUTCOME_BUSY;
	if (known->status.phase == PHASE_ABANDONED)
		return retry ? OUTCOME_NEW : OUTCOME_ABANDONED;
	return known->status.phase == PHASE_DONE ? OUTCOME_REPLAY : OUTCOME_FAILED;
}

/*
 * Fills in all of a new attempt but its ticket.  previous is zeroed if there is none.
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
	if (!key_is_others(ref))
		deadline = Min(deadline, ref->version.status.deadline);
	unlock_and_wait(ref->part, key_channel(ref->name.hash), deadline);
}

/*
 * Each look at the key copies its values, and a call that waits may look any number of
 * times.  So all but the first few share one context, which the caller switches from.
 */
static void
forget_last_look(KeyRef *ref, MemoryContext *scratch)
{
	if (*scratch == NULL)
		*scratch = AllocSetContextCreate(CurrentMemoryContext, "morphreg idem_begin",
										 ALLOCSET_SMALL_SIZES);
	MemoryContextReset(*scratch);
	MemoryContextSwitchTo(*scratch);
	ref->probed = false;
}

BeginResult
idem_begin(const BeginRequest *request)
{
	TimestampTz deadline = wait_deadline(request->wait);
	KeyTicket ticket = {.digest = key_digest(request->namespace, request->key)};
	uint8 fingerprint_digest[PG_SHA256_DIGEST_LENGTH];
	Bytes fingerprint = NO_BYTES;
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext scratch = NULL;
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

	for (int looks = 0;; looks++)
	{
		if (looks >= FIRST_LOOKS)
			forget_last_look(&ref, &scratch);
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
			if (key_revise_and_unlock(&ref, claim, &attempt, NULL))
				break;
		}
		else if (result.outcome == OUTCOME_BUSY && ref.part->now < deadline &&
				 !(ref.key != NULL && claimed_by_me(&ref.key->claim)))
			wait_for_key(&ref, deadline);
		else
		{
			/* The next repeat is served from memory, if there happens to be room. */
			if (ref.key == NULL)
				(void) key_install(&ref);
			partition_unlock(ref.part);
			break;
		}
	}
	MemoryContextSwitchTo(caller);

	if (result.outcome == OUTCOME_NEW)
	{
		result.ticket = token_encode(&idem_store, &ticket);
		result.key = (KeyInfo){.status = attempt.status};
	}
	else if (result.outcome == OUTCOME_MISMATCH)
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
