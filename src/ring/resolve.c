/*
 * resolve.c
 *	  Matching a reference such as "acme" against a ring.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"

#include "ring/ring.h"
#include "ring/unicode.h"

/* A shorter string is contained in too many others to mean anything. */
#define MIN_CONTAINED_CHARS 3

/* From the weakest to the strongest. */
typedef enum Match
{
	MATCH_NONE,
	MATCH_PART,
	MATCH_NAME,
	MATCH_ID
} Match;

static const double confidences[] = {
	[MATCH_NONE] = 0, [MATCH_PART] = 0.7, [MATCH_NAME] = 0.95, [MATCH_ID] = 1.0};

/* Folded text, as characters, so that no match begins inside one. */
static bool
contains(const FoldedText *whole, const FoldedText *part)
{
	if (part->original_len < MIN_CONTAINED_CHARS)
		return false;
	for (int at = 0; at + part->len <= whole->len; at++)
		if (whole->chars[at] == part->chars[0] &&
			memcmp(whole->chars + at, part->chars, part->len * sizeof(pg_wchar)) == 0)
			return true;
	return false;
}

static Match
match(const Reference *candidate, Bytes reference, const FoldedText *folded)
{
	FoldedText name;
	Match result = MATCH_NONE;

	if (bytes_equal(candidate->id, reference))
		return MATCH_ID;
	if (candidate->name.len == 0)
		return MATCH_NONE;

	name = fold_case(candidate->name);
	if (name.len == folded->len &&
		memcmp(name.chars, folded->chars, name.len * sizeof(pg_wchar)) == 0)
		result = MATCH_NAME;
	else if (contains(&name, folded) || contains(folded, &name))
		result = MATCH_PART;
	pfree(name.chars);
	return result;
}

/* The candidates that match best, in their order.  Reuses their array. */
References
ring_resolve(References candidates, Bytes reference, double *confidence)
{
	References best = {candidates.items, 0};
	Match strongest = MATCH_PART;
	FoldedText folded;

	reference = trim_space(reference);
	if (reference.len == 0)
		return best;

	folded = fold_case(reference);
	for (int i = 0; i < candidates.count; i++)
	{
		Match strength = match(&candidates.items[i], reference, &folded);

		if (strength > strongest)
		{
			strongest = strength;
			best.count = 0;
		}
		if (strength == strongest)
			best.items[best.count++] = candidates.items[i];
		CHECK_FOR_INTERRUPTS();
	}
	*confidence = confidences[strongest];
	return best;
}
