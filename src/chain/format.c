/*
 * format.c
 *	  The bytes behind lock keys and record hashes.
 *
 * Other programs compute the same keys, and stored records carry these hashes, so
 * nothing here may ever change.  docs/chain.md spells out both formats.
 */
#include "postgres.h"

#include "libpq/pqformat.h"
#include "port/pg_bswap.h"

#include "chain/chain.h"

#define LOCK_PREFIX "mnemo:chain:"
#define RECORD_PREFIX "morphreg:chain:v1"
#define NULL_FIELD_LENGTH PG_UINT32_MAX
#define UNIX_EPOCH_SHIFT ((POSTGRES_EPOCH_JDATE - UNIX_EPOCH_JDATE) * USECS_PER_DAY)

const char *const chain_kind_names[CHAIN_KINDS] = {
	[CHAIN_EVENT] = "event",
	[CHAIN_MEMORY] = "memory",
};

/* What the first record links to. */
static const char zero_hash[CHAIN_HASH_BYTES] = {0};
const Head chain_origin = {.seq = 0, .hash = {zero_hash, sizeof(zero_hash)}};

static void
put_bytes(StringInfo buf, Bytes bytes)
{
	appendBinaryStringInfo(buf, bytes.data, (int) bytes.len);
}

/* With its length in front, so that no two lists of fields give the same bytes. */
static void
put_field(StringInfo buf, Bytes text)
{
	Bytes utf8 = bytes_to_utf8(text);

	pq_sendint32(buf, utf8.data ? utf8.len : NULL_FIELD_LENGTH);
	if (utf8.data)
		put_bytes(buf, utf8);
}

/* The prefix keeps the thread "-" apart from no thread. */
Bytes
chain_thread_key(const Chain *chain)
{
	StringInfoData buf;

	if (chain->kind == CHAIN_EVENT || chain->thread.data == NULL)
		return bytes_of_cstring("-");
	initStringInfo(&buf);
	appendStringInfoString(&buf, "t:");
	put_bytes(&buf, chain->thread);
	return bytes_of(buf.data, buf.len);
}

ChainDigest
chain_digest(const Chain *chain)
{
	StringInfoData buf;
	ChainDigest digest;

	initStringInfo(&buf);
	appendStringInfoString(&buf, LOCK_PREFIX);
	appendStringInfoString(&buf, chain_kind_names[chain->kind]);
	pq_sendbyte(&buf, 0);
	put_bytes(&buf, bytes_to_utf8(chain->agent));
	pq_sendbyte(&buf, 0);
	if (chain->kind == CHAIN_MEMORY)
	{
		pq_sendbyte(&buf, chain->thread.data != NULL);
		if (chain->thread.data)
			put_bytes(&buf, bytes_to_utf8(chain->thread));
	}
	sha256_digest(bytes_of(buf.data, buf.len), digest.bytes);
	pfree(buf.data);
	return digest;
}

int64
chain_advisory_key(ChainDigest digest)
{
	uint64 key;

	memcpy(&key, digest.bytes, sizeof(key));
	return (int64) pg_ntoh64(key);
}

/* What record->hash should be.  Neither content nor prev_hash may be NULL. */
void
chain_record_hash(const Record *record, uint8 digest[CHAIN_HASH_BYTES])
{
	StringInfoData buf;

	initStringInfo(&buf);
	appendStringInfoString(&buf, RECORD_PREFIX);
	pq_sendbyte(&buf, 0);
	put_bytes(&buf, record->prev_hash);
	pq_sendint64(&buf, record->seq);
	/* Unsigned, because an edited row may say "infinity". */
	pq_sendint64(&buf, (uint64) record->created_at + UNIX_EPOCH_SHIFT);
	put_field(&buf, record->chain);
	put_field(&buf, record->agent);
	put_field(&buf, record->thread);
	sha256_digest(bytes_to_utf8(record->content), digest);
	put_bytes(&buf, bytes_of(digest, CHAIN_HASH_BYTES));

	sha256_digest(bytes_of(buf.data, buf.len), digest);
	pfree(buf.data);
}
