/*
 * json.c
 *	  Reading and building flat jsonb objects.
 */
#include "postgres.h"

#include "utils/numeric.h"

#include "core/pg/json.h"

JsonbValue *
json_field(Jsonb *object, const char *key)
{
	if (object == NULL || !JB_ROOT_IS_OBJECT(object))
		return NULL;
	return getKeyJsonValueFromContainer(&object->root, key, (int) strlen(key), NULL);
}

/* NULL also if the field is not a string. */
Bytes
json_string_field(Jsonb *object, const char *key)
{
	JsonbValue *value = json_field(object, key);

	if (value == NULL || value->type != jbvString)
		return NO_BYTES;
	return bytes_of(value->val.string.val, value->val.string.len);
}

static JsonbValue
string_or_null(Bytes text)
{
	if (text.data == NULL)
		return (JsonbValue){.type = jbvNull};
	return (JsonbValue){.type = jbvString,
						.val.string = {(int) text.len, unconstify(char *, text.data)}};
}

JsonbParseState *
json_begin(void)
{
	JsonbParseState *object = NULL;

	pushJsonbValue(&object, WJB_BEGIN_OBJECT, NULL);
	return object;
}

/* A scalar.  Its text is borrowed until json_end(). */
void
json_add(JsonbParseState *object, const char *key, JsonbValue *value)
{
	JsonbValue name = string_or_null(bytes_of_cstring(key));

	pushJsonbValue(&object, WJB_KEY, &name);
	pushJsonbValue(&object, WJB_VALUE, value);
}

void
json_add_text(JsonbParseState *object, const char *key, Bytes value)
{
	JsonbValue string = string_or_null(value);

	json_add(object, key, &string);
}

void
json_add_cstring(JsonbParseState *object, const char *key, const char *value)
{
	json_add_text(object, key, bytes_of_cstring(value));
}

void
json_add_int(JsonbParseState *object, const char *key, int64 value)
{
	JsonbValue number = {.type = jbvNumeric, .val.numeric = int64_to_numeric(value)};

	json_add(object, key, &number);
}

Bytes
json_end(JsonbParseState *object)
{
	JsonbValue *value = pushJsonbValue(&object, WJB_END_OBJECT, NULL);

	return bytes_of_datum(PointerGetDatum(JsonbValueToJsonb(value)));
}
