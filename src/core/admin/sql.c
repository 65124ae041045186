/*
 * sql.c
 *	  SQL functions that span the primitives.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_extension.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/rel.h"

#include "core/pg/rows.h"
#include "core/store/timer.h"
#include "core/ticket/lifetime.h"
#include "core/ticket/token.h"

/* check_install() complains about a budget that is fuller than this. */
#define HEADROOM_PERCENT 90

PG_FUNCTION_INFO_V1(morphreg_renew);
PG_FUNCTION_INFO_V1(morphreg_guard);
PG_FUNCTION_INFO_V1(morphreg_reset);
PG_FUNCTION_INFO_V1(morphreg_stats_rows);
PG_FUNCTION_INFO_V1(morphreg_check_install);

static Scope
enter_for_ticket(void)
{
	Scope scope = enter_scope();

	require_primary("tickets");
	return scope;
}

/* NULL if no store issues tickets like this one. */
static Store *
issuer_of(Bytes ticket)
{
	for (int i = 0; i < nstores; i++)
		if (token_is_for(stores[i], ticket))
			return stores[i];
	return NULL;
}

Datum
morphreg_renew(PG_FUNCTION_ARGS)
{
	Scope scope = enter_for_ticket();
	Bytes text = arg_ticket(fcinfo, 0);
	Store *store = issuer_of(text);
	Duration lease;
	Partition *part;
	Ticket *ticket;

	arg_require(fcinfo, 1, "lease");
	lease = arg_period(fcinfo, 1, "lease", 0);
	if (store == NULL)
		PG_RETURN_BOOL(false);
	if (store->renew)
		PG_RETURN_BOOL(store->renew(text, lease));

	ticket = ticket_lock(store, scope, text, &part);
	if (ticket == NULL)
		PG_RETURN_BOOL(false);
	ticket_renew(part, ticket, lease);
	partition_unlock(part);
	PG_RETURN_BOOL(true);
}

Datum
morphreg_guard(PG_FUNCTION_ARGS)
{
	Scope scope = enter_for_ticket();
	Bytes text = arg_ticket(fcinfo, 0);
	Store *store = issuer_of(text);

	if (store != NULL && store->ticket_gone == NULL)
		reject_argument("ticket",
						psprintf("is for %s, which need no guard", store->label),
						"Answer the key in the transaction that does the work.");
	if (store == NULL || !guard_ticket(store, scope, text))
		report_ticket_ended("Roll back, and take a new ticket before writing again.");
	PG_RETURN_BOOL(true);
}

Datum
morphreg_reset(PG_FUNCTION_ARGS)
{
	int first = 0;
	int last = nstores - 1;
	int64 removed = 0;
	Scope scope = enter_scope();

	if (!PG_ARGISNULL(0))
	{
		const char **names = palloc(nstores * sizeof(char *));

		for (int i = 0; i < nstores; i++)
			names[i] = stores[i]->name;
		first = last = arg_keyword(fcinfo, 0, "primitive", names, nstores);
	}

	for (int i = first; i <= last; i++)
	{
		if (stores[i]->purge_pending)
			stores[i]->purge_pending();
		removed += store_purge(stores[i], scope, false);
	}
	PG_RETURN_INT64(removed);
}

static void
add_metric(FunctionCallInfo fcinfo, const Store *store, const char *metric, int64 value)
{
	Row row = {0};

	row_add_cstring(&row, store->name);
	row_add_cstring(&row, metric);
	row_add_int(&row, value);
	rows_add(fcinfo, &row);
}

Datum
morphreg_stats_rows(PG_FUNCTION_ARGS)
{
	require_preload();
	rows_begin(fcinfo);
	for (int i = 0; i < nstores; i++)
	{
		Store *store = stores[i];

		store_sweep(store);
		for (int metric = 0; metric < NUM_METRICS; metric++)
			if (store->metric_names[metric] != NULL)
				add_metric(fcinfo, store, store->metric_names[metric],
						   store_metric(store, metric));
		add_metric(fcinfo, store, "memory_used", arena_used(store->shared->arena));
		add_metric(fcinfo, store, "memory_limit", (int64) store->budget_kb * 1024);
	}
	return (Datum) 0;
}

static char *
installed_version(void)
{
	Relation catalog = table_open(ExtensionRelationId, AccessShareLock);
	char *version = "none";
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&key, Anum_pg_extension_extname, BTEqualStrategyNumber, F_NAMEEQ,
				CStringGetDatum(EXTENSION_NAME));
	scan = systable_beginscan(catalog, ExtensionNameIndexId, true, NULL, 1, &key);
	tuple = systable_getnext(scan);
	if (HeapTupleIsValid(tuple))
	{
		bool isnull;

		version = TextDatumGetCString(heap_getattr(tuple, Anum_pg_extension_extversion,
												   RelationGetDescr(catalog), &isnull));
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return version;
}

static void
add_check(FunctionCallInfo fcinfo, const char *item, bool ok, const char *detail)
{
	Row row = {0};

	row_add_cstring(&row, item);
	row_add_bool(&row, ok);
	row_add_cstring(&row, detail);
	rows_add(fcinfo, &row);
}

static int
percent_of_budget(const Store *store, int64 bytes)
{
	return (int) (Max(bytes, 0) * 100 / 1024 / store->budget_kb);
}

/* A full cache is healthy: only what cannot be evicted takes headroom. */
static void
check_memory(FunctionCallInfo fcinfo, Store *store)
{
	int64 used;
	int pinned;

	store_sweep(store);
	used = arena_used(store->shared->arena);
	pinned = percent_of_budget(
		store, used - (store->evictable_bytes ? store->evictable_bytes() : 0));
	add_check(
		fcinfo, psprintf("%s memory", store->name), pinned < HEADROOM_PERCENT,
		psprintf("%d%% of %s (%d kB) is in use, and %d%% cannot be evicted.%s",
				 percent_of_budget(store, used), store->budget_setting,
				 store->budget_kb, pinned,
				 pinned < HEADROOM_PERCENT ? "" : " Raise it and restart the server."));
}

Datum
morphreg_check_install(PG_FUNCTION_ARGS)
{
	const char *version = installed_version();
	bool matches = strcmp(version, MORPHREG_VERSION) == 0;

	rows_begin(fcinfo);
	add_check(fcinfo, "preload", shared_base != NULL,
			  shared_base ? "morphreg is in shared_preload_libraries."
						  : preload_hint());
	add_check(
		fcinfo, "version", matches,
		psprintf("The library is %s and the SQL is %s.%s", MORPHREG_VERSION, version,
				 matches ? ""
						 : " Restart the server if the library has been replaced, "
						   "then run ALTER EXTENSION morphreg UPDATE."));
	for (int i = 0; i < nstores; i++)
		check_memory(fcinfo, stores[i]);
	return (Datum) 0;
}
