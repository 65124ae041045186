/*
 * handler.c
 *	  The function that idem_run calls, on behalf of its caller.
 */
#include "postgres.h"

#include "catalog/objectaccess.h"
#include "catalog/pg_type.h"
#include "mb/pg_wchar.h"
#include "parser/parse_func.h"
#include "pgstat.h"
#include "utils/fmgrprotos.h"
#include "utils/lsyscache.h"
#include "utils/varlena.h"

#include "idempotency/idempotency.h"

#define HANDLER_HINT "Name a function that takes one jsonb argument and returns jsonb."

static List *
parse_name(const char *text)
{
	List *parts;
	ListCell *cell;

	if (!SplitIdentifierString(pstrdup(text), '.', &parts) || parts == NIL ||
		list_length(parts) > 2)
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_NAME),
			 errmsg("argument \"handler\" is not a function's name"),
			 errhint(
				 "Pass name or schema.name, quoted as in SQL, with no arguments.")));
	foreach (cell, parts)
		lfirst(cell) = makeString(lfirst(cell));
	return parts;
}

/* By the caller's search_path, and with the caller's rights. */
Oid
handler_resolve(Bytes name)
{
	const Oid argument_type = JSONBOID;
	char *text = bytes_to_cstring(name);
	Oid handler = LookupFuncName(parse_name(text), 1, &argument_type, true);
	AclResult permission;

	if (!OidIsValid(handler))
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_FUNCTION),
						errmsg("handler function %s(jsonb) does not exist", text),
						errhint(HANDLER_HINT)));
	if (get_func_prokind(handler) != PROKIND_FUNCTION || get_func_retset(handler) ||
		get_func_rettype(handler) != JSONBOID)
		ereport(ERROR,
				(errcode(ERRCODE_WRONG_OBJECT_TYPE),
				 errmsg("handler %s(jsonb) is not a function that returns jsonb", text),
				 errhint(HANDLER_HINT)));

	permission = compat_may_execute(handler);
	if (permission != ACLCHECK_OK)
		aclcheck_error(permission, OBJECT_FUNCTION, get_func_name(handler));
	return handler;
}

/* jsonb calls 10.0 and 10 equal, but prints each as it was written. */
static Jsonb *
trim_numbers(Jsonb *json)
{
	JsonbIterator *iterator = JsonbIteratorInit(&json->root);
	JsonbParseState *state = NULL;
	JsonbValue *result = NULL;
	JsonbIteratorToken token;
	JsonbValue value;

	while ((token = JsonbIteratorNext(&iterator, &value, false)) != WJB_DONE)
	{
		bool has_value = token < WJB_BEGIN_ARRAY ||
						 (token == WJB_BEGIN_ARRAY && value.val.array.rawScalar);

		if (has_value && value.type == jbvNumeric)
			value.val.numeric = DatumGetNumeric(DirectFunctionCall1(
				numeric_trim_scale, NumericGetDatum(value.val.numeric)));
		result = pushJsonbValue(&state, token, has_value ? &value : NULL);
	}
	return JsonbValueToJsonb(result);
}

static char *
json_text(Jsonb *json)
{
	return JsonbToCString(NULL, &json->root, (int) VARSIZE(json));
}

/*
 * Receipts keep a hash of this: it must depend on no OID and no setting.  Those of
 * version 0.1.0 have the numbers as they were written.
 */
void
handler_fingerprint(Oid handler, Jsonb *args, BeginRequest *request)
{
	char *schema = get_namespace_name_or_temp(get_func_namespace(handler));
	char *name = get_func_name(handler);
	char *text = json_text(args);
	char *prefix;

	if (schema == NULL || name == NULL)
		elog(ERROR, "cache lookup failed for function %u", handler);
	prefix = psprintf("%d:%s.%s", pg_mbstrlen(schema), schema, name);
	if (strchr(text, '.') != NULL)
	{
		request->old_fingerprint = bytes_of_cstring(psprintf("%s(%s)", prefix, text));
		text = json_text(trim_numbers(args));
	}
	request->fingerprint = bytes_of_cstring(psprintf("%s(%s)", prefix, text));
}

Bytes
handler_call(Oid handler, Jsonb *args)
{
	LOCAL_FCINFO(call, 1);
	PgStat_FunctionCallUsage usage;
	FmgrInfo function;
	Datum reply;

	InvokeFunctionExecuteHook(handler);
	fmgr_info(handler, &function);
	InitFunctionCallInfoData(*call, &function, 1, InvalidOid, NULL, NULL);
	call->args[0] = (NullableDatum){JsonbPGetDatum(args), false};

	pgstat_init_function_usage(call, &usage);
	reply = FunctionCallInvoke(call);
	pgstat_end_function_usage(&usage, true);
	return call->isnull ? NO_BYTES : bytes_of_datum(reply);
}
