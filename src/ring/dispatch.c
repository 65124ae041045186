/*
 * dispatch.c
 *	  Which ids a verb and its JSON result admit.  Nothing here raises an error.
 *
 * A ring is useful because it is sparse: only touches of single entities, by id, count.
 */
#include "postgres.h"

#include "core/pg/json.h"
#include "ring/ring.h"
#include "ring/unicode.h"
#include "ring/uuid.h"

static const char *const entity_verbs[] = {"create", "get", "update", "delete"};

static const char *const entity_kinds[] = {"entity",  "concept", "document", "dataset",
										   "project", "person",	 "org",		 "artifact",
										   "service", "resource"};

static bool
is_entity(Jsonb *result)
{
	Bytes kind = json_string_field(result, "kind");

	if (bytes_equal(kind, bytes_of_cstring("edge")) ||
		bytes_equal(kind, bytes_of_cstring("event")) || json_field(result, "content"))
		return false;
	if (json_field(result, "entity_type"))
		return true;
	for (size_t i = 0; i < lengthof(entity_kinds); i++)
		if (bytes_equal(kind, bytes_of_cstring(entity_kinds[i])))
			return true;
	return false;
}

static bool
is_entity_verb(Bytes verb)
{
	for (size_t i = 0; i < lengthof(entity_verbs); i++)
		if (keyword_is(verb, entity_verbs[i]))
			return true;
	return false;
}

static Bytes
display_name(Jsonb *result)
{
	Bytes name = json_string_field(result, "name");

	if (name.len > 0)
		name = trim_space(name);
	return name.len > 0 ? name : NO_BYTES;
}

/* Returns how many it wrote: one or none. */
static int
admit_field(Jsonb *result, const char *field, Bytes name, Reference *admission)
{
	*admission = (Reference){canonical_uuid(json_string_field(result, field)), name, 0};
	return admission->id.data != NULL;
}

int
dispatch_admissions(Bytes verb, Jsonb *result, Reference admissions[MAX_ADMISSIONS])
{
	/* "attempted" marks a bulk call. */
	if (result == NULL || !JB_ROOT_IS_OBJECT(result) || json_field(result, "attempted"))
		return 0;

	if (is_entity_verb(verb) && is_entity(result))
		return admit_field(result, "id", display_name(result), admissions);
	if (keyword_is(verb, "merge"))
		return admit_field(result, "kept_id", NO_BYTES, admissions);
	if (keyword_is(verb, "link"))
	{
		int count = admit_field(result, "source_id", NO_BYTES, admissions);

		return count + admit_field(result, "target_id", NO_BYTES, admissions + count);
	}
	return 0;
}
