/*
 * unicode.c
 *	  White space and letter case, the same under every locale.
 *
 * The server has no case tables of its own before PostgreSQL 17, and its collations
 * fold only ASCII under the C locale.  Hence our table, for UTF-8 databases.
 */
#include "postgres.h"

#include "catalog/pg_collation.h"
#include "utils/formatting.h"

#include "ring/unicode.h"

#define MAX_FOLD_CHARS 3

/* Every stride'th character from first to last folds to itself plus shift. */
typedef struct FoldRange
{
	pg_wchar first;
	pg_wchar last;
	int stride;
	int shift;
	pg_wchar suffix[MAX_FOLD_CHARS - 1]; /* followed by these, where not zero */
} FoldRange;

static const FoldRange fold_ranges[] = {
#include "ring/casefold_table.inc"
};

/* Unicode's White_Space property. */
static bool
is_space(const char *character)
{
	pg_wchar c = (unsigned char) *character;

	if (IS_HIGHBIT_SET(c))
	{
		if (GetDatabaseEncoding() != PG_UTF8)
			return false;
		c = utf8_to_unicode((const unsigned char *) character);
	}
	return c == ' ' || (c >= '\t' && c <= '\r') || c == 0x85 || c == 0xA0 ||
		   c == 0x1680 || (c >= 0x2000 && c <= 0x200A) || c == 0x2028 || c == 0x2029 ||
		   c == 0x202F || c == 0x205F || c == 0x3000;
}

Bytes
trim_space(Bytes text)
{
	int encoding = GetDatabaseEncoding();
	uint32 start = 0;
	uint32 end = 0;

	for (uint32 at = 0, len; at < text.len; at += len)
	{
		len = pg_encoding_mblen(encoding, text.data + at);
		if (len > text.len - at)
			break;
		if (!is_space(text.data + at))
			end = at + len;
		else if (end == 0)
			start = at + len;
	}
	return bytes_of(text.data + start, end > 0 ? end - start : 0);
}

static int
compare_with_range(const void *key, const void *member)
{
	pg_wchar c = *(const pg_wchar *) key;
	const FoldRange *range = member;

	return (c > range->last) - (c < range->first);
}

/* Returns how many characters it wrote. */
static int
fold_character(pg_wchar c, pg_wchar *out)
{
	const FoldRange *range = bsearch(&c, fold_ranges, lengthof(fold_ranges),
									 sizeof(FoldRange), compare_with_range);
	int len = 1;

	out[0] = c;
	if (range == NULL || (c - range->first) % range->stride != 0)
		return len;
	out[0] += range->shift;
	for (; len < MAX_FOLD_CHARS && range->suffix[len - 1] != 0; len++)
		out[len] = range->suffix[len - 1];
	return len;
}

/* In other encodings the database's locale decides. */
FoldedText
fold_case(Bytes text)
{
	bool unicode = GetDatabaseEncoding() == PG_UTF8;
	FoldedText folded = {0};
	pg_wchar *original;

	if (!unicode)
		text =
			bytes_of_cstring(str_tolower(text.data, text.len, DEFAULT_COLLATION_OID));
	original = palloc((text.len + 1) * sizeof(pg_wchar));
	folded.original_len = pg_mb2wchar_with_len(text.data, original, (int) text.len);
	if (!unicode)
		return (FoldedText){original, folded.original_len, folded.original_len};

	folded.chars = palloc(sizeof(pg_wchar) * MAX_FOLD_CHARS * folded.original_len);
	for (int i = 0; i < folded.original_len; i++)
		folded.len += fold_character(original[i], folded.chars + folded.len);
	pfree(original);
	return folded;
}
