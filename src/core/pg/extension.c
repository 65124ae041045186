/*
 * extension.c
 *	  Cached catalog facts about the extension, and checks on the server's state.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/namespace.h"
#include "commands/extension.h"
#include "miscadmin.h"
#include "utils/inval.h"
#include "utils/syscache.h"

#include "core/pg/extension.h"

static Oid cached_extension = InvalidOid;
static Oid cached_schema = InvalidOid;

/* The cached OIDs are good while these two agree. */
static uint64 catalog_generation = 1;
static uint64 cached_generation = 0;

static void
catalogs_changed(Datum arg, int cache, uint32 hash)
{
	catalog_generation++;
}

/*
 * pg_extension sends no invalidations before PostgreSQL 18, but creating or dropping
 * the extension always touches pg_proc.
 */
static void
read_catalogs(void)
{
	uint64 generation = catalog_generation;

	if (cached_generation == 0)
	{
		CacheRegisterSyscacheCallback(PROCOID, catalogs_changed, 0);
		CacheRegisterSyscacheCallback(NAMESPACEOID, catalogs_changed, 0);
	}
	cached_generation = PG_UINT64_MAX;
	cached_extension = get_extension_oid(EXTENSION_NAME, true);
	cached_schema = get_namespace_oid(EXTENSION_NAME, true);
	cached_generation = generation;
}

static Oid
extension_oid(void)
{
	if (unlikely(cached_generation != catalog_generation))
		read_catalogs();
	return cached_extension;
}

/* InvalidOid if the extension is not installed. */
Oid
extension_schema(void)
{
	return OidIsValid(extension_oid()) ? cached_schema : InvalidOid;
}

bool
extension_exists(void)
{
	return OidIsValid(extension_oid());
}

void
report_not_installed(void)
{
	ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					errmsg("extension \"morphreg\" is not installed in this database"),
					errhint("Run CREATE EXTENSION morphreg.")));
}

Scope
current_scope(void)
{
	Oid oid = extension_oid();

	if (!OidIsValid(oid))
		report_not_installed();
	return make_scope(MyDatabaseId, oid);
}

/* A standby would give a second, private answer. */
void
require_primary(const char *what)
{
	if (RecoveryInProgress())
		ereport(ERROR, (errcode(ERRCODE_READ_ONLY_SQL_TRANSACTION),
						errmsg("cannot use %s on a standby", what),
						errhint("Send this call to the primary.")));
}

void
require_writable(const char *what)
{
	require_primary(what);
	if (XactReadOnly)
		ereport(ERROR, (errcode(ERRCODE_READ_ONLY_SQL_TRANSACTION),
						errmsg("cannot use %s in a read-only transaction", what),
						errhint("Make this call in a read-write transaction.")));
}
