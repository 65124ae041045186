/*
 * token.c
 *	  The text of a ticket: a tag that names the store, then bytes in base64url.
 */
#include "postgres.h"

#include "common/base64.h"

#include "core/token.h"

#define MAX_TOKEN_CHARS 64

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

/* Swaps between the two base64 alphabets, either way. */
static void
swap_alphabet(char *text, size_t len)
{
	for (char *c = text; c < text + len; c++)
	{
		if (*c == '+' || *c == '-')
			*c ^= '+' ^ '-';
		else if (*c == '/' || *c == '_')
			*c ^= '/' ^ '_';
	}
}

char *
token_encode(const Store *store, const void *bytes)
{
	char *text = palloc(MAX_TOKEN_CHARS + 1);
	int nchars =
		pg_b64_encode(bytes, store->ticket_bytes, text + 1, MAX_TOKEN_CHARS - 1);

	Assert(store->ticket_bytes % 3 == 0 && nchars > 0);
	text[0] = store->ticket_tag;
	swap_alphabet(text + 1, nchars);
	text[nchars + 1] = '\0';
	return text;
}

bool
token_is_for(const Store *store, Bytes text)
{
	return text.len == (uint32) store->ticket_bytes / 3 * 4 + 1 &&
		   text.data[0] == store->ticket_tag;
}

/* False for anything that token_encode() could not have written for this store. */
bool
token_decode(const Store *store, Bytes text, void *bytes)
{
	char chars[MAX_TOKEN_CHARS];
	int nchars = (int) text.len - 1;

	if (!token_is_for(store, text))
		return false;
	memcpy(chars, text.data + 1, nchars);
	swap_alphabet(chars, nchars);
	return pg_b64_decode(chars, nchars, bytes, store->ticket_bytes) ==
		   store->ticket_bytes;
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
report_ticket_ended(const char *hint)
{
	ereport(ERROR, (errcode(ERRCODE_TICKET_ENDED),
					errmsg("the ticket no longer holds what it was given for"),
					errhint("%s", hint)));
}
