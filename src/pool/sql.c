/*
 * sql.c
 *	  The SQL functions of pools and their schedulers.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/array.h"
#include "utils/timestamp.h"

#include "pool/pool.h"

#define DEFAULT_PLACEMENT_LEASE (60 * USECS_PER_SEC)

PG_FUNCTION_INFO_V1(morphreg_pool_define);
PG_FUNCTION_INFO_V1(morphreg_pool_drop);
PG_FUNCTION_INFO_V1(morphreg_pool_open);
PG_FUNCTION_INFO_V1(morphreg_pool_close);
PG_FUNCTION_INFO_V1(morphreg_pool_maintain);
PG_FUNCTION_INFO_V1(morphreg_pool_capacity);
PG_FUNCTION_INFO_V1(morphreg_pool_evict);
PG_FUNCTION_INFO_V1(morphreg_pool_admit);
PG_FUNCTION_INFO_V1(morphreg_pool_requeue);
PG_FUNCTION_INFO_V1(morphreg_pool_begin_pass);
PG_FUNCTION_INFO_V1(morphreg_pool_withdraw);
PG_FUNCTION_INFO_V1(morphreg_pool_next_read);
PG_FUNCTION_INFO_V1(morphreg_pool_wait);
PG_FUNCTION_INFO_V1(morphreg_pool_surface_waits);
PG_FUNCTION_INFO_V1(morphreg_pool_describe);

static const char *const outcome_names[] = {
	[OPEN_RESUMED] = "resumed",
	[OPEN_SLOT] = "slot",
	[OPEN_OVERFLOW] = "overflow",
	[OPEN_EXHAUSTED] = "exhausted",
};

static const char *const admission_names[] = {
	[ADMISSION_ADMITTED] = "admitted",
	[ADMISSION_HELD] = "held",
	[ADMISSION_UNREAD] = "unread",
};

/* Opens a call whose first argument is "identity". */
static Applicant
arg_applicant(FunctionCallInfo fcinfo)
{
	Applicant applicant = {.scope = store_enter(&pool_store)};

	applicant.identity = arg_name(fcinfo, 0, "identity");
	return applicant;
}

/* The same, for one that goes on with "node", "run" and "branch". */
static Applicant
arg_scheduled_applicant(FunctionCallInfo fcinfo)
{
	Applicant applicant = arg_applicant(fcinfo);

	applicant.node = arg_name(fcinfo, 1, "node");
	applicant.run = arg_name(fcinfo, 2, "run");
	applicant.branch = arg_optional_name(fcinfo, 3, "branch");
	return applicant;
}

static int32
arg_limit(FunctionCallInfo fcinfo, int n, const char *name)
{
	int64 limit = arg_size(fcinfo, n, name, 0);

	if (limit > MAX_POOL_SIZE)
		reject_argument(name, "must be at most " CppAsString2(MAX_POOL_SIZE),
						"For no bound at all, pass unlimited => true.");
	return (int32) limit;
}

Datum
morphreg_pool_define(PG_FUNCTION_ARGS)
{
	Applicant applicant = arg_applicant(fcinfo);
	int32 size;
	int32 overflow;

	arg_require(fcinfo, 1, "pool");
	size = arg_limit(fcinfo, 1, "pool");
	overflow = arg_limit(fcinfo, 2, "overflow");
	if (arg_flag(fcinfo, 3, false))
		overflow = UNLIMITED;
	PG_RETURN_BOOL(pool_define(applicant.scope, applicant.identity, size, overflow));
}

Datum
morphreg_pool_drop(PG_FUNCTION_ARGS)
{
	Applicant applicant = arg_applicant(fcinfo);

	PG_RETURN_BOOL(pool_drop(applicant.scope, applicant.identity));
}

static bool
pool_open_row(FunctionCallInfo fcinfo, Row *row)
{
	Applicant applicant = arg_applicant(fcinfo);
	TicketRequest ticket;
	Duration wait;
	Opening opening;
	bool opened;

	applicant.node = arg_optional_name(fcinfo, 1, "node");
	applicant.run = arg_optional_name(fcinfo, 2, "run");
	applicant.branch = arg_optional_name(fcinfo, 3, "branch");
	applicant.share = arg_flag(fcinfo, 4, false);
	wait = arg_wait(fcinfo, 5, "wait");
	ticket = arg_ticket_request(fcinfo, 6, &pool_store, applicant.scope);
	opening = pool_open(&applicant, &ticket, wait);
	opened = opening.outcome != OPEN_EXHAUSTED;

	row_add_cstring(row, outcome_names[opening.outcome]);
	row_add_cstring(row, opened ? ticket.text : NULL);
	row_add_optional_int(row, opening.slot, opening.slot != 0);
	row_add_optional(row, BoolGetDatum(opening.warm), opened);
	row_add_optional_int(row, opening.fence, opened);
	row_add_bytes(row,
				  opened ? NO_BYTES : hold_json(applicant.identity, &opening.refusal));
	return true;
}

Datum
morphreg_pool_open(PG_FUNCTION_ARGS)
{
	return return_one_row(fcinfo, pool_open_row);
}

Datum
morphreg_pool_close(PG_FUNCTION_ARGS)
{
	Scope scope = store_enter(&pool_store);

	PG_RETURN_BOOL(pool_close(scope, arg_ticket(fcinfo, 0)));
}

static bool
pool_maintain_row(FunctionCallInfo fcinfo, Row *row)
{
	Applicant applicant = arg_applicant(fcinfo);
	Duration older_than = arg_wait(fcinfo, 1, "older_than");
	TicketRequest ticket = arg_ticket_request(fcinfo, 2, &pool_store, applicant.scope);
	Opening opening;

	if (!pool_maintain(&applicant, &ticket, older_than, &opening))
		return false;
	row_add_cstring(row, ticket.text);
	row_add_int(row, opening.slot);
	row_add_int(row, opening.fence);
	return true;
}

Datum
morphreg_pool_maintain(PG_FUNCTION_ARGS)
{
	return return_one_row(fcinfo, pool_maintain_row);
}

static bool
pool_capacity_row(FunctionCallInfo fcinfo, Row *row)
{
	Applicant applicant = arg_applicant(fcinfo);
	Capacity capacity;
	bool admitted;
	bool bounded;

	applicant.branch = arg_optional_name(fcinfo, 1, "branch");
	applicant.share = arg_flag(fcinfo, 2, false);
	capacity = pool_capacity(&applicant, &admitted);
	bounded = capacity.reading.overflow != UNLIMITED;

	row_add_bytes(row, applicant.identity);
	row_add_int(row, capacity.reading.size);
	row_add_int(row, capacity.reading.slots);
	row_add_int(row, capacity.reading.idle);
	row_add_int(row, capacity.in_use);
	row_add_int(row, capacity.reading.maintaining);
	row_add_optional_int(row, capacity.reading.overflow, bounded);
	row_add_int(row, capacity.reading.overflow_in_use);
	row_add_int(row, capacity.placements);
	row_add_int(row, capacity.waiting);
	row_add_optional_int(row, capacity.admits, bounded || capacity.closed);
	row_add_bool(row, admitted);
	return true;
}

Datum
morphreg_pool_capacity(PG_FUNCTION_ARGS)
{
	return return_one_row(fcinfo, pool_capacity_row);
}

Datum
morphreg_pool_evict(PG_FUNCTION_ARGS)
{
	Applicant applicant = arg_applicant(fcinfo);

	PG_RETURN_BOOL(
		pool_evict(applicant.scope, applicant.identity, arg_int(fcinfo, 1, "fence")));
}

static bool
pool_admit_row(FunctionCallInfo fcinfo, Row *row)
{
	Applicant applicant = arg_scheduled_applicant(fcinfo);
	Duration lease = arg_period(fcinfo, 5, "lease", DEFAULT_PLACEMENT_LEASE);
	Admission admission;
	Reading hold;
	Bytes resume;

	applicant.share = arg_flag(fcinfo, 4, false);
	admission = pool_admit(&applicant, lease, &hold, &resume);
	row_add_cstring(row, admission_names[admission]);
	row_add_bytes(row, admission == ADMISSION_HELD
						   ? hold_json(applicant.identity, &hold)
						   : NO_BYTES);
	row_add_bytes(row, resume);
	return true;
}

Datum
morphreg_pool_admit(PG_FUNCTION_ARGS)
{
	return return_one_row(fcinfo, pool_admit_row);
}

Datum
morphreg_pool_requeue(PG_FUNCTION_ARGS)
{
	Applicant applicant = arg_scheduled_applicant(fcinfo);
	int64 attempt = PG_ARGISNULL(4) ? 1 : PG_GETARG_INT64(4);
	Bytes resume = arg_optional_json(fcinfo, 5, "resume");
	Bytes detail = arg_bytes(fcinfo, 6);
	Reading reading;

	if (PG_ARGISNULL(3) != PG_ARGISNULL(4))
		reject_argument("attempt", "goes with \"branch\"",
						"Pass both of them, or neither.");
	if (attempt < 1)
		reject_argument("attempt", "must be at least 1", "Count attempts from 1.");
	reading = pool_requeue(&applicant, resume);
	return return_bytes(fcinfo, requeue_json(applicant.identity, &reading, detail,
											 applicant.branch, attempt));
}

Datum
morphreg_pool_begin_pass(PG_FUNCTION_ARGS)
{
	Scope scope = store_enter(&pool_store);
	Bytes run = arg_name(fcinfo, 0, "run");
	Datum *elements;
	bool *nulls;
	Bytes *nodes;
	int count;

	arg_require(fcinfo, 1, "in_flight");
	deconstruct_array(PG_GETARG_ARRAYTYPE_P(1), TEXTOID, -1, false, TYPALIGN_INT,
					  &elements, &nulls, &count);
	nodes = palloc(count * sizeof(Bytes));
	for (int i = 0; i < count; i++)
	{
		/* array_agg over an outer join gives a NULL, which names no node. */
		nodes[i] = nulls[i] ? bytes_of("", 0) : bytes_of_datum(elements[i]);
		check_name_size(nodes[i], "in_flight");
	}
	PG_RETURN_INT64(pool_begin_pass(scope, run, nodes, count));
}

Datum
morphreg_pool_withdraw(PG_FUNCTION_ARGS)
{
	Scope scope = store_enter(&pool_store);
	Bytes run = arg_name(fcinfo, 0, "run");

	PG_RETURN_BOOL(pool_withdraw(scope, run, arg_name(fcinfo, 1, "node")));
}

Datum
morphreg_pool_next_read(PG_FUNCTION_ARGS)
{
	Scope scope = store_enter(&pool_store);
	Interval *sleep = palloc0(sizeof(Interval));

	if (!pool_next_read(scope, arg_name(fcinfo, 0, "run"), &sleep->time))
		PG_RETURN_NULL();
	PG_RETURN_INTERVAL_P(sleep);
}

Datum
morphreg_pool_wait(PG_FUNCTION_ARGS)
{
	Scope scope = store_enter(&pool_store);
	Bytes run = arg_name(fcinfo, 0, "run");

	arg_require(fcinfo, 1, "wait");
	PG_RETURN_BOOL(pool_wait(scope, run, arg_wait(fcinfo, 1, "wait")));
}

Datum
morphreg_pool_surface_waits(PG_FUNCTION_ARGS)
{
	Scope scope = store_enter(&pool_store);
	Bytes run = arg_name(fcinfo, 0, "run");
	Row row = {0};
	ListCell *cell;

	rows_begin(fcinfo);
	foreach (cell, pool_surface_waits(scope, run))
	{
		const HeldNode *held = lfirst(cell);

		row_add_bytes(&row, held->node);
		row_add_bytes(&row, held->identity);
		row_add_cstring(&row, WAIT_KIND);
		row_add_cstring(&row, wait_message(held));
		row_add_bool(&row, false);
		row_add_bytes(&row, hold_json(held->identity, &held->reading));
		rows_add(fcinfo, &row);
	}
	return (Datum) 0;
}

Datum
morphreg_pool_describe(PG_FUNCTION_ARGS)
{
	Jsonb *hold = bytes_to_jsonb(arg_bytes(fcinfo, 0));

	return return_bytes(fcinfo, bytes_of_cstring(hold_describe(hold)));
}
