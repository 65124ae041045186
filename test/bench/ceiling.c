/*
 * ceiling.c
 *	  Functions that do nothing, to show what any extension's call must cost.
 *
 * Each returns constants in the shape and size of the real function's usual result.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "funcapi.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/memutils.h"

PG_MODULE_MAGIC;

#define TICKET "t0123456789abcdef0123456789abcdef0123456789abcdef"
#define SOME_ID Int64GetDatum(INT64CONST(851508715606481))

PG_FUNCTION_INFO_V1(ceiling_true);
PG_FUNCTION_INFO_V1(ceiling_instance_acquire);
PG_FUNCTION_INFO_V1(ceiling_instance_release);
PG_FUNCTION_INFO_V1(ceiling_pool_open);
PG_FUNCTION_INFO_V1(ceiling_idem_begin);
PG_FUNCTION_INFO_V1(ceiling_idem_run);
PG_FUNCTION_INFO_V1(ceiling_rate_take);

static Datum
single_row(FunctionCallInfo fcinfo, Datum *values, bool *nulls)
{
	ReturnSetInfo *info = (ReturnSetInfo *) fcinfo->resultinfo;

	info->isDone = ExprSingleResult;
	return HeapTupleGetDatum(
		heap_form_tuple(BlessTupleDesc(info->expectedDesc), values, nulls));
}

Datum
ceiling_true(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(true);
}

Datum
ceiling_instance_acquire(PG_FUNCTION_ARGS)
{
	Datum values[7] = {SOME_ID,
					   CStringGetTextDatum(TICKET),
					   BoolGetDatum(true),
					   CStringGetTextDatum("pending"),
					   0,
					   Int64GetDatum(1)};
	bool nulls[7] = {[4] = true, [6] = true};

	return single_row(fcinfo, values, nulls);
}

Datum
ceiling_instance_release(PG_FUNCTION_ARGS)
{
	return CStringGetTextDatum("destroyed");
}

Datum
ceiling_pool_open(PG_FUNCTION_ARGS)
{
	Datum values[6] = {CStringGetTextDatum("slot"), CStringGetTextDatum(TICKET),
					   Int64GetDatum(1), BoolGetDatum(true), SOME_ID};
	bool nulls[6] = {[5] = true};

	return single_row(fcinfo, values, nulls);
}

Datum
ceiling_idem_begin(PG_FUNCTION_ARGS)
{
	Datum values[5] = {CStringGetTextDatum("new"),
					   CStringGetTextDatum(TICKET "0123456789abcd"), 0, 0,
					   Int64GetDatum(1)};
	bool nulls[5] = {[2] = true, [3] = true};

	return single_row(fcinfo, values, nulls);
}

Datum
ceiling_idem_run(PG_FUNCTION_ARGS)
{
	static Datum reply;
	Datum values[3] = {CStringGetTextDatum("replay")};
	bool nulls[3] = {[2] = true};

	if (reply == 0)
	{
		Datum parsed =
			DirectFunctionCall1(jsonb_in, CStringGetDatum("{\"order\": 42}"));
		MemoryContext old = MemoryContextSwitchTo(TopMemoryContext);

		reply = datumCopy(parsed, false, -1);
		MemoryContextSwitchTo(old);
	}
	values[1] = reply;
	return single_row(fcinfo, values, nulls);
}

Datum
ceiling_rate_take(PG_FUNCTION_ARGS)
{
	Datum values[4] = {BoolGetDatum(true), Float8GetDatum(0), Int64GetDatum(99000),
					   Float8GetDatum(35.123456)};
	bool nulls[4] = {0};

	return single_row(fcinfo, values, nulls);
}
