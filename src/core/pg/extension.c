/*
 * extension.c
 *	  Cached catalog facts about the extension, and checks on the server's state.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "commands/extension.h"
#include "miscadmin.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "core/pg/extension.h"

/* Rises whenever the cached OIDs may have changed. */
static uint64 catalog_generation = 0;

static void
catalogs_changed(Datum arg, int cache, uint32 hash)
{
	catalog_generation++;
}

/*
 * pg_extension sends no invalidations before PostgreSQL 18, but creating or dropping
 * the extension always touches pg_proc.
 */
static uint64
current_generation(void)
{
	if (catalog_generation == 0)
	{
		CacheRegisterSyscacheCallback(PROCOID, catalogs_changed, 0);
		catalog_generation = 1;
	}
	return catalog_generation;
}

static Oid
extension_oid(void)
{
	static Oid oid = InvalidOid;
	static uint64 generation = 0;
	uint64 now = current_generation();

	if (generation != now)
	{
		oid = get_extension_oid(EXTENSION_NAME, true);
		generation = now;
	}
	return oid;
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

/* The OID, which stays valid only once the caller has locked the relation. */
Oid
extension_relation(RelationName *relation)
{
	uint64 now = current_generation();

	/* REINDEX CONCURRENTLY gives an index a new OID, and its name to that one. */
	if (relation->generation == now)
	{
		HeapTuple tuple = SearchSysCache1(RELOID, ObjectIdGetDatum(relation->oid));

		if (HeapTupleIsValid(tuple))
		{
			Form_pg_class form = (Form_pg_class) GETSTRUCT(tuple);
			bool same = strcmp(NameStr(form->relname), relation->name) == 0;

			ReleaseSysCache(tuple);
			if (same)
				return relation->oid;
		}
	}

	relation->oid =
		get_relname_relid(relation->name, get_namespace_oid(EXTENSION_NAME, false));
	if (!OidIsValid(relation->oid))
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_TABLE),
				 errmsg("relation \"morphreg.%s\" does not exist", relation->name),
				 errhint("The extension's tables and indexes must keep their names.")));
	relation->generation = now;
	return relation->oid;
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
