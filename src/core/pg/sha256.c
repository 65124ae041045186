/*
 * sha256.c
 *	  SHA-256, from the library that the server itself uses.
 */
#include "postgres.h"

#ifdef USE_OPENSSL
#include <openssl/evp.h>
#else
#include "common/cryptohash.h"
#endif

#include "core/pg/sha256.h"

#ifdef USE_OPENSSL

/*
 * Through pg_cryptohash, OpenSSL 3 looks the algorithm up for every digest, which takes
 * longer than hashing a key.  A context that is given no algorithm keeps its last.
 */
static bool
compute(Bytes input, uint8 *digest)
{
	static EVP_MD_CTX *context = NULL;
	static bool ready = false;

	if (context == NULL)
		context = EVP_MD_CTX_new();
	ready = context && EVP_DigestInit_ex(context, ready ? NULL : EVP_sha256(), NULL) &&
			EVP_DigestUpdate(context, input.data, input.len) &&
			EVP_DigestFinal_ex(context, digest, NULL);
	return ready;
}

#else

static bool
compute(Bytes input, uint8 *digest)
{
	pg_cryptohash_ctx *context = pg_cryptohash_create(PG_SHA256);
	bool done =
		pg_cryptohash_init(context) == 0 &&
		pg_cryptohash_update(context, (const uint8 *) input.data, input.len) == 0 &&
		pg_cryptohash_final(context, digest, PG_SHA256_DIGEST_LENGTH) == 0;

	pg_cryptohash_free(context);
	return done;
}

#endif

void
sha256_digest(Bytes input, uint8 digest[PG_SHA256_DIGEST_LENGTH])
{
	if (!compute(input, digest))
		elog(ERROR, "could not compute SHA-256");
}
