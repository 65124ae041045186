/*
 * digest.c
 *	  How keys and tickets are hashed.  Receipts store these, so they can never change.
 */
#include "postgres.h"

#include "port/pg_bswap.h"

#include "core/pg/sha256.h"
#include "idempotency/key.h"

/* The leading bytes of a SHA-256. */
static void
short_digest(Bytes input, void *result, size_t len)
{
	uint8 digest[PG_SHA256_DIGEST_LENGTH];

	sha256_digest(input, digest);
	memcpy(result, digest, len);
}

KeyDigest
key_digest(Bytes namespace, Bytes key)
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

void
hash_ticket(const KeyTicket *ticket, uint8 hash[TICKET_HASH_BYTES])
{
	short_digest(bytes_of(ticket, sizeof(KeyTicket)), hash, TICKET_HASH_BYTES);
}
