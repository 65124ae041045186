/*
 * token.c
 *	  The text of a ticket: a tag that names the store, then bytes in hex.
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "core/ticket/token.h"

#define MAX_TOKEN_BYTES 31

/* The strong generator has a high cost per call, so it is asked in bulk. */
void
token_random(void *secret, size_t len)
{
	static uint8 stock[2048];
	static size_t left = 0;

	if (left < len)
	{
		if (!pg_strong_random(stock, sizeof(stock)))
			elog(ERROR, "could not generate random bytes for a ticket");
		left = sizeof(stock);
	}
	left -= len;
	memcpy(secret, stock + left, len);
}

char *
token_encode(const Store *store, const void *bytes)
{
	char *text = palloc(2 * store->ticket_bytes + 2);

	text[0] = store->ticket_tag;
	text[1 + hex_encode(bytes, store->ticket_bytes, text + 1)] = '\0';
	return text;
}

bool
token_is_for(const Store *store, Bytes text)
{
	return text.len == (uint32) 2 * store->ticket_bytes + 1 &&
		   text.data[0] == store->ticket_tag;
}

/* NULL if no store issues tickets like this one. */
Store *
token_issuer(Bytes ticket)
{
	for (int i = 0; i < nstores; i++)
		if (token_is_for(stores[i], ticket))
			return stores[i];
	return NULL;
}

/* False for anything that token_encode() could not have written for this store. */
bool
token_decode(const Store *store, Bytes text, void *bytes)
{
	char digits[2 * MAX_TOKEN_BYTES + 1];
	size_t len = 2 * (size_t) store->ticket_bytes;

	if (!token_is_for(store, text))
		return false;

	/* hex_decode() would raise an error. */
	memcpy(digits, text.data + 1, len);
	digits[len] = '\0';
	if (strspn(digits, "0123456789abcdef") != len)
		return false;
	hex_decode(digits, len, bytes);
	return true;
}

/* Takes the same time wherever they differ. */
bool
secrets_equal(const uint8 *a, const uint8 *b, size_t len)
{
	uint8 difference = 0;

	for (size_t i = 0; i < len; i++)
		difference |= a[i] ^ b[i];
	return difference == 0;
}

/* The ticket itself is never shown. */
void
report_ticket_ended(const char *detail, const char *hint)
{
	ereport(ERROR, (errcode(ERRCODE_TICKET_ENDED),
					errmsg("the ticket no longer holds what it was given for"),
					errdetail("%s", detail), errhint("%s", hint)));
}
