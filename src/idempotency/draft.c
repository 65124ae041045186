/*
 * draft.c
 *	  Changes to a key that wait for their commit.
 *
 * The first change claims the key.  Each subtransaction then has one draft of it, on
 * a stack above the public version.  A draft's blobs are in shared memory already, so
 * publishing cannot fail.  The top draft goes to the receipt just before the commit,
 * and to shared memory just after it.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "core/admin/launcher.h"
#include "core/pg/txn.h"
#include "core/store/wait.h"
#include "idempotency/key.h"
#include "idempotency/receipt.h"

typedef struct Draft
{
	TxnAction action;
	struct ClaimedKey *owner;
	struct Draft *below;
	KeyVersion version;
	Duration period; /* see Revision */
	bool began;		 /* its first change began an attempt */
	bool announced;	 /* which was made public at once */
} Draft;

typedef struct ClaimedKey
{
	HashedName name;
	Partition *part;
	Key *key; /* the claim keeps it in memory */
	Draft *top;
	bool was_durable; /* in any version: its receipt must follow */
} ClaimedKey;

static NameMap *claimed_keys = NULL;

const KeyVersion *
own_version(const HashedName *name)
{
	return &((ClaimedKey *) name_map_find(claimed_keys, name))->top->version;
}

static KeyVersion *
version_below(Draft *draft)
{
	return draft->below ? &draft->below->version : &draft->owner->key->public;
}

static void
free_blob_unless_shared(Arena *arena, Blob blob, Blob one, Blob other)
{
	if (blob.first != one.first && blob.first != other.first)
		blob_free(arena, &blob);
}

/* Frees a version's blobs, but for those that its neighbours share. */
static void
free_version(Arena *arena, const KeyVersion *version, const KeyVersion *one,
			 const KeyVersion *other)
{
	free_blob_unless_shared(arena, version->labels, one->labels, other->labels);
	free_blob_unless_shared(arena, version->answer, one->answer, other->answer);
}

static void
forget_claimed_key(ClaimedKey *claimed)
{
	name_map_remove(&claimed_keys, &claimed->name);
	pfree(claimed);
}

/*
 * A lease does not run out under a claim, so neither does the time start to run for
 * which the key is then remembered.  True if it had to be extended.
 */
static bool
keep_lease_until(KeyStatus *status, TimestampTz now)
{
	bool overdue = status->phase == PHASE_IN_FLIGHT && status->deadline < now;

	if (overdue)
		status->deadline = now;
	return overdue;
}

static void
unclaim(ClaimedKey *claimed)
{
	Key *key = claimed->key;

	key->claim = NO_CLAIM;
	if (key->public.status.phase == PHASE_UNKNOWN ||
		scope_was_dropped(key->entry.space))
		key_destroy(claimed->part, key);
	else
	{
		key_schedule(claimed->part, key);
		wake_waiters(claimed->part, key_channel(key->entry.hash));
	}
	forget_claimed_key(claimed);
}

static bool
needs_receipt(const KeyStatus *status)
{
	return status->durable && status->phase != PHASE_UNKNOWN;
}

static void
write_receipt(TxnAction *action)
{
	Draft *draft = (Draft *) action;
	ClaimedKey *claimed = draft->owner;
	MemoryContext scratch;
	MemoryContext old;
	KeyInfo info;

	if (draft != claimed->top)
		return;

	/* A long transaction must not use up the time that others are promised. */
	if (draft->period != 0)
		draft->version.status.deadline = GetCurrentTimestamp() + draft->period;
	else
		keep_lease_until(&draft->version.status, GetCurrentTimestamp());
	if (!claimed->was_durable)
		return;

	scratch = AllocSetContextCreate(TopTransactionContext, "morphreg receipt",
									ALLOCSET_DEFAULT_SIZES);
	old = MemoryContextSwitchTo(scratch);
	key_copy(claimed->part->arena, &draft->version, &info);
	receipt_write(claimed->name.space, (const KeyDigest *) claimed->name.bytes.data,
				  needs_receipt(&info.status) ? &info : NULL,
				  claimed->key->may_have_row);
	MemoryContextSwitchTo(old);
	MemoryContextDelete(scratch);
}

/* Drafts commit from the bottom up: the top one speaks for them all. */
static void
publish(TxnAction *action)
{
	Draft *top = (Draft *) action;
	ClaimedKey *claimed = top->owner;
	const KeyVersion *above = &top->version;
	Partition *part;
	Key *key;

	if (top != claimed->top)
		return;
	part = partition_lock(claimed->part);
	key = claimed->key;
	for (Draft *draft = top; draft != NULL; draft = draft->below)
	{
		free_version(part->arena, version_below(draft), above, above);
		above = version_below(draft);
	}
	key->public = top->version;
	key->receipt_is_current = needs_receipt(&key->public.status);
	key->may_have_row |= key->receipt_is_current;
	if (key->receipt_is_current)
		sweeper_expect(receipt_expiry(&key->public.status));
	unclaim(claimed);
	partition_unlock(part);
}

static void
discard(TxnAction *action, SubTransactionId aborted)
{
	Draft *draft = (Draft *) action;
	ClaimedKey *claimed = draft->owner;
	Partition *part = partition_lock(claimed->part);
	KeyVersion *below = version_below(draft);

	if (draft->began && draft->below != NULL && draft->below->action.subxid < aborted)
	{
		/* An attempt that only this transaction knew of is abandoned all the same. */
		free_blob_unless_shared(part->arena, draft->version.answer, below->answer,
								below->answer);
		draft->version.answer = NO_BLOB;
		draft->version.status.held = false;
		abandon(&draft->version.status, CAUSE_ROLLBACK, part->now);
		draft->period = draft->version.status.ttl;
		txn_pass_to_parent(action);
	}
	else
	{
		free_version(part->arena, &draft->version, below, below);
		if (draft->announced)
			abandon(&below->status, CAUSE_ROLLBACK, part->now);
		claimed->top = draft->below;
		if (claimed->top == NULL)
		{
			if (keep_lease_until(&below->status, part->now))
				claimed->key->receipt_is_current = false;
			unclaim(claimed);
		}
		pfree(draft);
	}
	partition_unlock(part);
}

static const TxnActionType draft_action = {
	.pre_commit = write_receipt, .commit = publish, .rollback = discard};

/* Stores the revision's blobs, and gives the key a record if it has none. */
static bool
reserve(KeyRef *ref, const Revision *revision, KeyVersion *next)
{
	Arena *arena = ref->part->arena;
	Blob labels = NO_BLOB;
	Blob answer = NO_BLOB;

	if (key_is_over_limit(ref) || !blob_store(arena, &labels, revision->labels) ||
		!blob_store(arena, &answer, revision->answer) ||
		(ref->key == NULL && !key_install(ref)))
	{
		blob_free(arena, &labels);
		blob_free(arena, &answer);
		return false;
	}
	next->status = revision->status;
	next->labels = revision->labels.data ? labels : ref->version.labels;
	next->answer = revision->sets_answer ? answer : ref->version.answer;
	return true;
}

static void
claim_key(KeyRef *ref, ClaimedKey *claimed, Claim claim, Draft *draft,
		  const KeyVersion *next)
{
	Key *key = ref->key;

	claimed->part = ref->part;
	claimed->key = key;
	claimed->was_durable = key->public.status.durable;
	key->claim = claim;
	key_unschedule(ref->part, key);
	if (draft->began)
	{
		free_version(ref->part->arena, &key->public, next, next);
		key->public = *next;
		key->receipt_is_current = false;
		draft->announced = true;
	}
}

/*
 * A released savepoint's draft joins its parent's, which frees the answer it replaced.
 */
static Draft *
fold_released_drafts(ClaimedKey *claimed)
{
	Draft *top;

	while ((top = claimed->top)->below != NULL &&
		   txn_owner(&top->below->action) == txn_owner(&top->action))
	{
		Draft *below = top->below;

		free_version(claimed->part->arena, &below->version, version_below(below),
					 &top->version);
		below->version = top->version;
		below->period = top->period;
		claimed->top = below;
		txn_remove(&top->action);
		pfree(top);
	}
	return top;
}

/*
 * Changes a locked key that nobody else has claimed.  False, with nothing changed,
 * if there is no room.
 */
static bool
key_revise(KeyRef *ref, Claim claim, const Revision *revision)
{
	ClaimedKey *claimed = name_map_find(claimed_keys, &ref->name);
	Draft *top = claimed ? fold_released_drafts(claimed) : NULL;
	bool stacks = top == NULL || txn_owner(&top->action) != claim.subxid;
	Draft *draft =
		stacks ? MemoryContextAllocZero(TopTransactionContext, sizeof(Draft)) : top;
	KeyVersion next;

	if (claimed == NULL)
	{
		claimed = named_alloc(TopTransactionContext, sizeof(ClaimedKey), &ref->name);
		name_map_add(&claimed_keys, TopMemoryContext, &claimed->name);
	}
	if (!reserve(ref, revision, &next))
	{
		if (top == NULL)
			forget_claimed_key(claimed);
		if (stacks)
			pfree(draft);
		return false;
	}

	if (stacks)
		draft->began = revision->labels.data != NULL;
	if (top == NULL)
		claim_key(ref, claimed, claim, draft, &next);
	if (!stacks)
		free_version(ref->part->arena, &draft->version, version_below(draft), &next);
	else
	{
		draft->owner = claimed;
		draft->below = top;
		draft->period = top ? top->period : 0;
		claimed->top = draft;
		txn_add(&draft->action, &draft_action);
	}

	if (revision->period != 0 || next.status.deadline != ref->version.status.deadline)
		draft->period = revision->period;
	draft->version = ref->version = next;
	claimed->was_durable |= next.status.durable;
	return true;
}

/* Unlocks the key.  False means: room has been made, so lock it and decide again. */
bool
key_revise_and_unlock(KeyRef *ref, Claim claim, const Revision *revision,
					  KeyInfo *result)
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
