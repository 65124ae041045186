/*
 * triggers.c
 *	  The two triggers of a tracked table.
 *
 * They are ordinary triggers.  So a restore creates them after it has loaded the rows,
 * and they stay silent for rows that logical replication brings: either way the records
 * arrive by themselves, and none is doubled.  For partitions, see is_being_restored().
 *
 * The server copies the row trigger to each partition, but not the one for TRUNCATE.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_trigger.h"
#include "executor/spi.h"
#include "tcop/tcopprot.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "chain/track/track.h"
#include "core/pg/extension.h"

#define FUNCTION_NAME "chain_capture"
#define FUNCTION "morphreg." FUNCTION_NAME "()"

#define ROW_TYPE                                                                       \
	(TRIGGER_TYPE_ROW | TRIGGER_TYPE_INSERT | TRIGGER_TYPE_UPDATE | TRIGGER_TYPE_DELETE)
#define TRUNCATE_TYPE (TRIGGER_TYPE_BEFORE | TRIGGER_TYPE_TRUNCATE)

typedef enum TriggerState
{
	TRIGGER_IS_ABSENT,
	TRIGGER_IS_WEAKENED,
	TRIGGER_IS_IN_FORCE
} TriggerState;

static bool
is_ours(const Trigger *trigger)
{
	return get_func_namespace(trigger->tgfoid) == extension_schema() &&
		   strcmp(get_func_name(trigger->tgfoid), FUNCTION_NAME) == 0;
}

static TriggerState
trigger_state(Oid oid, int type)
{
	Relation relation = table_open(oid, NoLock);
	TriggerState state = TRIGGER_IS_ABSENT;

	for (int i = 0; relation->trigdesc && i < relation->trigdesc->numtriggers; i++)
	{
		const Trigger *trigger = &relation->trigdesc->triggers[i];
		bool fires = trigger->tgenabled == TRIGGER_FIRES_ON_ORIGIN ||
					 trigger->tgenabled == TRIGGER_FIRES_ALWAYS;

		if (state != TRIGGER_IS_IN_FORCE && trigger->tgtype == type && is_ours(trigger))
			state = fires && trigger->tgqual == NULL && trigger->tgnattr == 0
						? TRIGGER_IS_IN_FORCE
						: TRIGGER_IS_WEAKENED;
	}
	table_close(relation, NoLock);
	return state;
}

static bool
rows_are_captured(const List *members)
{
	ListCell *cell;

	foreach (cell, members)
		if (trigger_state(lfirst_oid(cell), ROW_TYPE) != TRIGGER_IS_IN_FORCE)
			return false;
	return true;
}

/* Their rows show in the table, though its triggers and its key do not reach them. */
bool
triggers_miss_heirs(Oid oid)
{
	return get_rel_relkind(oid) == RELKIND_RELATION &&
		   find_inheritance_children(oid, NoLock) != NIL;
}

/* A partition that came after chain_track() has no trigger for TRUNCATE. */
bool
triggers_are_in_force(const List *members)
{
	ListCell *cell;

	foreach (cell, members)
		if (trigger_state(lfirst_oid(cell), TRUNCATE_TYPE) == TRIGGER_IS_WEAKENED)
			return false;
	return trigger_state(linitial_oid(members), TRUNCATE_TYPE) == TRIGGER_IS_IN_FORCE &&
		   rows_are_captured(members) && !triggers_miss_heirs(linitial_oid(members));
}

static void
run_command(const char *command)
{
	SPI_connect();
	if (SPI_execute(command, false, 0) != SPI_OK_UTILITY)
		elog(ERROR, "could not run \"%s\"", command);
	SPI_finish();
}

static char *
quoted_name(Oid relation)
{
	return quote_qualified_identifier(get_namespace_name(get_rel_namespace(relation)),
									  get_rel_name(relation));
}

/*
 * Whoever adds a partition must be allowed the row trigger that comes with it.  As a
 * statement, the GRANT would run event triggers as a superuser, on the caller's path.
 */
static void
let_owner_add_partitions(Oid oid)
{
	Relation relation = table_open(oid, NoLock);
	Oid owner = relation->rd_rel->relowner;
	Oid function = DatumGetObjectId(
		DirectFunctionCall1(regprocedurein, CStringGetDatum(FUNCTION)));
	char *grant;
	Oid caller;
	int context;

	table_close(relation, NoLock);
	if (DatumGetBool(DirectFunctionCall3(
			has_function_privilege_id_id, ObjectIdGetDatum(owner),
			ObjectIdGetDatum(function), CStringGetTextDatum("EXECUTE"))))
		return;

	grant = psprintf("GRANT EXECUTE ON FUNCTION " FUNCTION " TO %s",
					 quote_identifier(GetUserNameFromId(owner, false)));
	GetUserIdAndSecContext(&caller, &context);
	SetUserIdAndSecContext(BOOTSTRAP_SUPERUSERID, context |
													  SECURITY_LOCAL_USERID_CHANGE |
													  SECURITY_RESTRICTED_OPERATION);
	ExecuteGrantStmt(
		castNode(GrantStmt, linitial_node(RawStmt, pg_parse_query(grant))->stmt));
	SetUserIdAndSecContext(caller, context);
}

/* Creates or mends them.  One that is in force stays as it is, ALWAYS included. */
void
triggers_create(const List *members)
{
	Oid table = linitial_oid(members);
	ListCell *cell;

	if (!rows_are_captured(members))
		run_command(psprintf("CREATE OR REPLACE TRIGGER morphreg_track "
							 "AFTER INSERT OR UPDATE OR DELETE ON %s "
							 "FOR EACH ROW EXECUTE FUNCTION " FUNCTION,
							 quoted_name(table)));
	foreach (cell, members)
	{
		Oid member = lfirst_oid(cell);

		if ((member == table || get_rel_relkind(member) == RELKIND_RELATION) &&
			trigger_state(member, TRUNCATE_TYPE) != TRIGGER_IS_IN_FORCE)
			run_command(psprintf("CREATE OR REPLACE TRIGGER morphreg_track_truncate "
								 "BEFORE TRUNCATE ON %s EXECUTE FUNCTION " FUNCTION,
								 quoted_name(member)));

		/* Sessions keep what the registry said. */
		CacheInvalidateRelcacheByRelid(member);
	}
	if (get_rel_relkind(table) == RELKIND_PARTITIONED_TABLE)
		let_owner_add_partitions(table);
}

void
triggers_drop(const List *members)
{
	List *commands = NIL;
	ListCell *cell;

	foreach (cell, members)
	{
		Relation relation = table_open(lfirst_oid(cell), NoLock);

		for (int i = 0; relation->trigdesc && i < relation->trigdesc->numtriggers; i++)
		{
			const Trigger *trigger = &relation->trigdesc->triggers[i];

			if (!trigger->tgisclone && is_ours(trigger))
				commands = lappend(commands, psprintf("DROP TRIGGER %s ON %s",
													  quote_identifier(trigger->tgname),
													  quoted_name(lfirst_oid(cell))));
		}
		table_close(relation, NoLock);
	}
	foreach (cell, commands)
		run_command(lfirst(cell));
}
