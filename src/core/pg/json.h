/*
 * json.h
 *	  Reading and building flat jsonb objects.
 */
#ifndef MORPHREG_JSON_H
#define MORPHREG_JSON_H

#include "core/pg/bytes.h"

/* NULL if the value is NULL, is not an object, or lacks the key. */
extern JsonbValue *json_field(Jsonb *object, const char *key);
extern Bytes json_string_field(Jsonb *object, const char *key);

extern JsonbParseState *json_begin(void);
extern void json_add(JsonbParseState *object, const char *key, JsonbValue *value);
extern void json_add_text(JsonbParseState *object, const char *key, Bytes value);
extern void json_add_cstring(JsonbParseState *object, const char *key,
							 const char *value);
extern void json_add_int(JsonbParseState *object, const char *key, int64 value);
extern Bytes json_end(JsonbParseState *object);

#endif
