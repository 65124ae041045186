/*
 * sha256.c
 *	  SHA-256 from the server's cryptohash, without a context per digest.
 */
#include "postgres.h"

#include "common/cryptohash.h"
#include "utils/memutils.h"
#include "utils/resowner.h"

#include "core/sha256.h"

/* Making a context costs more than hashing a key, so one lasts the session. */
static pg_cryptohash_ctx *
session_context(void)
{
	static pg_cryptohash_ctx *context = NULL;

	if (context == NULL)
	{
		ResourceOwner caller = CurrentResourceOwner;
		MemoryContext old = MemoryContextSwitchTo(TopMemoryContext);

		PG_TRY();
		{
			CurrentResourceOwner = ResourceOwnerCreate(NULL, "morphreg SHA-256");
			context = pg_cryptohash_create(PG_SHA256);
		}
		PG_FINALLY();
		{
			CurrentResourceOwner = caller;
			MemoryContextSwitchTo(old);
		}
		PG_END_TRY();
	}
	return context;
}

void
sha256_digest(Bytes input, uint8 digest[PG_SHA256_DIGEST_LENGTH])
{
	pg_cryptohash_ctx *context = session_context();

	if (pg_cryptohash_init(context) < 0 ||
		pg_cryptohash_update(context, (const uint8 *) input.data, input.len) < 0 ||
		pg_cryptohash_final(context, digest, PG_SHA256_DIGEST_LENGTH) < 0)
		elog(ERROR, "could not compute SHA-256: %s", pg_cryptohash_error(context));
}
