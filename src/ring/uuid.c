/*
 * uuid.c
 *	  UUIDs as applications write them.
 */
#include "postgres.h"

#include "core/pg/args.h"
#include "ring/uuid.h"

#define URN_PREFIX "urn:uuid:"
#define UUID_DIGITS 32
#define UUID_CHARS 36

static bool
is_hyphen_position(int at)
{
	return at == 8 || at == 13 || at == 18 || at == 23;
}

/*
 * In lower case with hyphens, or NO_BYTES if the text is no UUID.  The server's uuid
 * input accepts other forms than these, and raises on bad ones.
 */
Bytes
canonical_uuid(Bytes text)
{
	const uint32 prefix_len = strlen(URN_PREFIX);
	char uuid[UUID_CHARS];
	const char *next;

	if (text.len == UUID_CHARS + 2 && text.data[0] == '{' &&
		text.data[text.len - 1] == '}')
		text = bytes_of(text.data + 1, UUID_CHARS);
	else if (text.len == UUID_CHARS + prefix_len &&
			 keyword_is(bytes_of(text.data, prefix_len), URN_PREFIX))
		text = bytes_of(text.data + prefix_len, UUID_CHARS);
	if (text.len != UUID_CHARS && text.len != UUID_DIGITS)
		return NO_BYTES;

	next = text.data;
	for (int at = 0; at < UUID_CHARS; at++)
	{
		if (is_hyphen_position(at))
		{
			if (text.len == UUID_CHARS && *next++ != '-')
				return NO_BYTES;
			uuid[at] = '-';
		}
		else if (isxdigit((unsigned char) *next))
			uuid[at] = (char) pg_ascii_tolower((unsigned char) *next++);
		else
			return NO_BYTES;
	}
	return bytes_copy(bytes_of(uuid, UUID_CHARS));
}
