/*
 * rows.c
 *	  Returning result rows.
 *
 * Rows take their shape from the SQL declaration, and trailing columns that it does
 * not know are left out.  That keeps a newer library working under older SQL.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "executor/executor.h"
#include "funcapi.h"
#include "utils/tuplestore.h"

#include "core/pg/rows.h"

static ReturnSetInfo *
result_info(FunctionCallInfo fcinfo)
{
	ReturnSetInfo *info = (ReturnSetInfo *) fcinfo->resultinfo;

	if (info == NULL || !IsA(info, ReturnSetInfo) || info->expectedDesc == NULL)
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg("set-valued function called in context that cannot accept a set")));
	return info;
}

static void
check_columns(TupleDesc desc, const Row *row)
{
	if (desc->natts > row->ncolumns)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("the morphreg library is older than its SQL definitions"),
				 errhint("Install the matching library and restart the server.")));
}

/* Also called if the executor wants no second row, as under LIMIT. */
static void
forget_answer(Datum function)
{
	((FmgrInfo *) DatumGetPointer(function))->fn_extra = NULL;
}

/*
 * The value-per-call protocol, without the cost of SRF_FIRSTCALL_INIT.  The executor
 * comes back for a second row, and the work must not be done again then.
 */
Datum
return_one_row(FunctionCallInfo fcinfo, RowMaker make_row)
{
	ReturnSetInfo *info = result_info(fcinfo);
	Datum function = PointerGetDatum(fcinfo->flinfo);
	Row row;

	row.ncolumns = 0;
	if (fcinfo->flinfo->fn_extra == NULL && make_row(fcinfo, &row))
	{
		TupleDesc desc = BlessTupleDesc(info->expectedDesc);

		check_columns(desc, &row);
		RegisterExprContextCallback(info->econtext, forget_answer, function);
		fcinfo->flinfo->fn_extra = info;
		info->isDone = ExprMultipleResult;
		return HeapTupleGetDatum(heap_form_tuple(desc, row.values, row.nulls));
	}

	UnregisterExprContextCallback(info->econtext, forget_answer, function);
	forget_answer(function);
	info->isDone = ExprEndResult;
	PG_RETURN_NULL();
}

Datum
return_bytes(FunctionCallInfo fcinfo, Bytes value)
{
	if (value.data == NULL)
		PG_RETURN_NULL();
	return bytes_to_datum(value);
}

void
rows_begin(FunctionCallInfo fcinfo)
{
	InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
}

/* Leaves the row empty, ready to be filled again. */
void
rows_add(FunctionCallInfo fcinfo, Row *row)
{
	ReturnSetInfo *info = result_info(fcinfo);

	check_columns(info->setDesc, row);
	tuplestore_putvalues(info->setResult, info->setDesc, row->values, row->nulls);
	row->ncolumns = 0;
}
