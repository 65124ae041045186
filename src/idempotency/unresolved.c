/*
 * unresolved.c
 *	  Keys that nobody has answered: listing them, and counting what becomes of them.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/typcache.h"

#include "core/admin/listing.h"
#include "idempotency/key.h"
#include "idempotency/receipt.h"

PG_FUNCTION_INFO_V1(morphreg_idem_unresolved_rows);

/*
 * A lapse or an expiry is seen by the key's timer if it is in memory, and again when
 * its receipt is deleted.  The timer leaves a credit, so that the deletion counts only
 * those that no timer saw.
 */
typedef struct Credits
{
	pg_atomic_uint32 abandoned;
	pg_atomic_uint32 expired;
} Credits;

typedef struct Candidates
{
	Tuplesortstate *sort; /* of digests, with repeats */
	KeyDigest latest;	  /* found under a lock, where the sort may not be given it */
	bool has_latest;
} Candidates;

static Credits *credits;

static void
set_up(void *memory, LWLockPadded *locks, void *arg)
{
	credits = memory;
	pg_atomic_init_u32(&credits->abandoned, 0);
	pg_atomic_init_u32(&credits->expired, 0);
}

void
unresolved_init(void)
{
	shmem_add((SharedArea){"morphreg_unresolved", sizeof(Credits), 0, 0, set_up});
}

static void
count_in_memory(int metric, pg_atomic_uint32 *credit, bool has_receipt)
{
	store_count(&idem_store, metric, 1);
	if (has_receipt)
		pg_atomic_fetch_add_u32(credit, 1);
}

/* For a key with no answer, whose timer has fired. */
void
count_unresolved_key(const Key *key, TimestampTz now)
{
	const KeyStatus *status = &key->public.status;
	bool has_receipt = status->durable && key_has(key, KEY_MAY_HAVE_ROW);

	if (status->phase == PHASE_IN_FLIGHT)
		count_in_memory(METRIC_ABANDONED, &credits->abandoned, has_receipt);
	if (receipt_expiry(status) <= now)
		count_in_memory(METRIC_EXPIRED_UNRESOLVED, &credits->expired,
						key_has(key, KEY_ROW_IS_CURRENT));
}

static void
count_in_table(int metric, pg_atomic_uint32 *credit)
{
	uint32 left = pg_atomic_read_u32(credit);

	while (left > 0)
		if (pg_atomic_compare_exchange_u32(credit, &left, left - 1))
			return;
	store_count(&idem_store, metric, 1);
}

/* For a receipt with no answer, as it is deleted.  Timers have fired up to "as_of". */
void
count_unresolved_receipt(const KeyStatus *status, TimestampTz as_of)
{
	if (status->phase == PHASE_IN_FLIGHT && status->deadline <= as_of)
		count_in_table(METRIC_ABANDONED, &credits->abandoned);
	if (receipt_expiry(status) <= as_of)
		count_in_table(METRIC_EXPIRED_UNRESOLVED, &credits->expired);
}

static bool
note_key(Partition *part, void *entry, void *arg)
{
	Candidates *candidates = arg;
	const Key *key = entry;
	NameBuffer buffer;

	candidates->has_latest = !is_answered(&key->public.status) ||
							 is_claimed(&key->cached.claim) ||
							 key_has(key, KEY_UNCONFIRMED);
	memcpy(&candidates->latest, entry_name(part, entry, &buffer).bytes.data,
		   sizeof(KeyDigest));
	return true;
}

static void
sort_noted_key(void *arg)
{
	Candidates *candidates = arg;

	if (candidates->has_latest)
		tuplesort_putdatum(candidates->sort, UUIDPGetDatum(&candidates->latest), false);
	candidates->has_latest = false;
}

static void
list_if_unresolved(Listing *listing, const KeyDigest *digest)
{
	KeyInfo key;
	Row *row;

	if (!key_lookup(listing->scope, digest, &key) || is_answered(&key.status))
		return;
	row = listing_row(listing);
	row_add_bytes(row, key.labels[LABEL_NAMESPACE]);
	row_add_bytes(row, key.labels[LABEL_KEY]);
	row_add_cstring(row, phase_names[key.status.phase]);
	row_add_bytes(row, key.labels[LABEL_KIND]);
	row_add_int(row, key.status.attempt);
	row_add_int(row, key.status.reserved_at);
	row_add_int(row, key.status.deadline);
}

/*
 * Memory and the table only name candidates.  Each is then looked up once, as
 * idem_lookup would.  Memory goes first: a key that leaves it meanwhile has its receipt
 * by then.
 */
Datum
morphreg_idem_unresolved_rows(PG_FUNCTION_ARGS)
{
	Scope scope = store_enter(&idem_store);
	Candidates candidates = {tuplesort_begin_datum(
		UUIDOID, lookup_type_cache(UUIDOID, TYPECACHE_LT_OPR)->lt_opr, InvalidOid,
		false, work_mem, NULL, TUPLESORT_NONE)};
	Listing listing;
	Datum digest;
	bool isnull;

	walk_marked_entries(&idem_store, KIND_KEY, scope,
						(Walker){note_key, &candidates, sort_noted_key});
	receipts_sort_unresolved(candidates.sort);
	tuplesort_performsort(candidates.sort);

	listing_begin(&listing, fcinfo, scope);
	while (compat_tuplesort_getdatum(candidates.sort, &digest, &isnull))
	{
		if (!isnull &&
			(!candidates.has_latest ||
			 memcmp(DatumGetUUIDP(digest), &candidates.latest, sizeof(KeyDigest)) != 0))
		{
			candidates.latest = *DatumGetUUIDP(digest);
			candidates.has_latest = true;
			list_if_unresolved(&listing, &candidates.latest);
		}
		listing_flush(&listing);
		CHECK_FOR_INTERRUPTS();
	}
	tuplesort_end(candidates.sort);
	return listing_end(&listing);
}
