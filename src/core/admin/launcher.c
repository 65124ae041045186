/*
 * launcher.c
 *	  Background workers that remove expired receipts.
 *
 * A launcher, connected to no database, starts a sweeper in one database at a time.
 * DROP DATABASE and CREATE DATABASE ... TEMPLATE give other sessions five seconds to
 * leave, so a sweeper stays for about one, and comes back if there is more to do.
 *
 * Commits note when their receipts expire, and the launcher acts on that.  Receipts
 * that came some other way, such as a restore, are found by a round of all databases.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/xact.h"
#include "catalog/pg_database.h"
#include "postmaster/bgworker.h"
#include "postmaster/interrupt.h"
#include "storage/ipc.h"
#include "tcop/tcopprot.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "core/admin/launcher.h"
#include "core/pg/settings.h"
#include "idempotency/receipt.h"

#define LAUNCHER_NAP_MS 2000
#define LAUNCHER_RESTART_SECONDS 10
#define VISIT_USECS USECS_PER_SEC

/* datconnlimit of a database whose drop was interrupted. */
#define INVALID_DATABASE (-2)

/* What the launcher tells a sweeper. */
typedef struct Visit
{
	Oid database;
	Oid owner;
	TimestampTz first_expiry; /* no receipt there expires earlier */
} Visit;

static double sweep_interval;

/* Databases that share a slot are visited together. */
static pg_atomic_uint64 *
expiry_slot(Oid database)
{
	IdemShared *shared = idem_store.shared->extra;

	return &shared->next_expiry[database % NUM_EXPIRY_SLOTS];
}

static void
expect_in(Oid database, TimestampTz expiry)
{
	pg_atomic_uint64 *slot = expiry_slot(database);
	uint64 known = pg_atomic_read_u64(slot);

	while (expiry < (TimestampTz) known &&
		   !pg_atomic_compare_exchange_u64(slot, &known, expiry))
		;
}

/* A committed receipt in this database expires then. */
void
sweeper_expect(TimestampTz expiry)
{
	expect_in(MyDatabaseId, expiry);
}

static BackgroundWorker
describe_worker(const char *name, const char *function, int restart)
{
	BackgroundWorker worker = {.bgw_flags = BGWORKER_SHMEM_ACCESS |
											BGWORKER_BACKEND_DATABASE_CONNECTION,
							   .bgw_start_time = BgWorkerStart_RecoveryFinished,
							   .bgw_restart_time = restart,
							   .bgw_library_name = EXTENSION_NAME};

	strlcpy(worker.bgw_name, name, BGW_MAXLEN);
	strlcpy(worker.bgw_type, name, BGW_MAXLEN);
	strlcpy(worker.bgw_function_name, function, BGW_MAXLEN);
	return worker;
}

/* False if there is no point in going on. */
static bool
sweep_batch(TimestampTz *next)
{
	bool swept = false;

	StartTransactionCommand();
	PushActiveSnapshot(GetTransactionSnapshot());
	if (extension_exists())
		swept = receipts_remove_expired(next);
	else
		*next = NEVER;
	PopActiveSnapshot();
	CommitTransactionCommand();
	return swept;
}

void
morphreg_sweeper_main(Datum arg)
{
	TimestampTz arrived;
	TimestampTz next;
	Visit visit;

	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();
	memcpy(&visit, MyBgworkerEntry->bgw_extra, sizeof(Visit));

	/* So that the database's owner may end us, as DROP DATABASE ... FORCE does. */
	MyProc->roleId = visit.owner;
	BackgroundWorkerInitializeConnectionByOid(visit.database, InvalidOid, 0);

	/* Whatever the database's settings, wait for nobody and conflict with nobody. */
	SetConfigOption("default_transaction_isolation", "read committed", PGC_SUSET,
					PGC_S_OVERRIDE);
	SetConfigOption("synchronous_commit", "off", PGC_SUSET, PGC_S_OVERRIDE);
	SetConfigOption("lock_timeout", "500ms", PGC_SUSET, PGC_S_OVERRIDE);
	SetConfigOption("search_path", "", PGC_SUSET, PGC_S_OVERRIDE);

	arrived = GetCurrentTimestamp();
	next = visit.first_expiry;
	while (sweep_batch(&next) && next <= arrived &&
		   GetCurrentTimestamp() < arrived + VISIT_USECS)
		;
	sweeper_expect(next);
}

/* A Visit for each. */
static List *
list_databases(void)
{
	MemoryContext caller = CurrentMemoryContext;
	List *databases = NIL;
	Relation catalog;
	TableScanDesc scan;
	HeapTuple tuple;

	StartTransactionCommand();
	catalog = table_open(DatabaseRelationId, AccessShareLock);
	scan = table_beginscan_catalog(catalog, 0, NULL);
	while ((tuple = heap_getnext(scan, ForwardScanDirection)) != NULL)
	{
		Form_pg_database form = (Form_pg_database) GETSTRUCT(tuple);

		if (form->datallowconn && form->datconnlimit != INVALID_DATABASE)
		{
			MemoryContext old = MemoryContextSwitchTo(caller);
			Visit *visit = palloc(sizeof(Visit));

			*visit = (Visit){form->oid, form->datdba, NEVER};
			databases = lappend(databases, visit);
			MemoryContextSwitchTo(old);
		}
	}
	table_endscan(scan);
	table_close(catalog, AccessShareLock);
	CommitTransactionCommand();
	MemoryContextSwitchTo(caller);
	return databases;
}

static void
send_sweeper(const Visit *visit)
{
	static bool complained = false;
	BackgroundWorker worker =
		describe_worker("morphreg sweeper", "morphreg_sweeper_main", BGW_NEVER_RESTART);
	BackgroundWorkerHandle *handle;
	bool started;

	worker.bgw_notify_pid = MyProcPid;
	memcpy(worker.bgw_extra, visit, sizeof(Visit));

	started = RegisterDynamicBackgroundWorker(&worker, &handle);
	if (started && WaitForBackgroundWorkerShutdown(handle) == BGWH_POSTMASTER_DIED)
		proc_exit(1);
	if (!started)
		expect_in(visit->database, visit->first_expiry);
	if (!started && !complained)
		ereport(WARNING, (errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
						  errmsg("morphreg has no worker to remove expired receipts"),
						  errhint("Raise \"max_worker_processes\".")));
	complained = !started;
}

static void
visit_databases(bool all)
{
	TimestampTz now = GetCurrentTimestamp();
	TimestampTz due[NUM_EXPIRY_SLOTS];
	bool any = false;
	ListCell *cell;

	/* Cleared before the visit, so that no commit's note is lost. */
	for (Oid slot = 0; slot < NUM_EXPIRY_SLOTS; slot++)
	{
		due[slot] = NEVER;
		if (all || (TimestampTz) pg_atomic_read_u64(expiry_slot(slot)) <= now)
			due[slot] = (TimestampTz) pg_atomic_exchange_u64(expiry_slot(slot), NEVER);
		if (all)
			due[slot] = DT_NOBEGIN;
		any |= due[slot] != NEVER;
	}
	if (!any)
		return;

	foreach (cell, list_databases())
	{
		Visit *visit = lfirst(cell);

		visit->first_expiry = due[visit->database % NUM_EXPIRY_SLOTS];
		if (visit->first_expiry != NEVER)
			send_sweeper(visit);
	}
}

void
morphreg_launcher_main(Datum arg)
{
	MemoryContext context = AllocSetContextCreate(TopMemoryContext, "morphreg launcher",
												  ALLOCSET_DEFAULT_SIZES);
	TimestampTz last_round = 0;
	long nap = LAUNCHER_NAP_MS;

	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();
	BackgroundWorkerInitializeConnection(NULL, NULL, 0);

	for (;;)
	{
		TimestampTz now;
		bool round_is_due;

		(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, nap,
						 compat_wait_event("MorphregLauncher"));
		ResetLatch(MyLatch);
		CHECK_FOR_INTERRUPTS();
		if (ConfigReloadPending)
		{
			ConfigReloadPending = false;
			ProcessConfigFile(PGC_SIGHUP);
		}

		now = GetCurrentTimestamp();
		round_is_due =
			now < last_round || now >= last_round + setting_duration(sweep_interval);
		if (round_is_due)
			last_round = now;
		MemoryContextSwitchTo(context);
		visit_databases(round_is_due);
		MemoryContextReset(context);

		/* A visit that ran out of time has left a backlog. */
		nap = GetCurrentTimestamp() - now >= VISIT_USECS ? 0 : LAUNCHER_NAP_MS;
	}
}

void
sweeper_init(void)
{
	BackgroundWorker launcher = describe_worker(
		"morphreg launcher", "morphreg_launcher_main", LAUNCHER_RESTART_SECONDS);

	define_time_setting("morphreg.idem_sweep_interval",
						"How often every database is checked for expired receipts.",
						&sweep_interval, MS_PER_MINUTE);

	/* pg_upgrade must have the cluster to itself. */
	if (!IsBinaryUpgrade)
		RegisterBackgroundWorker(&launcher);
}
