/*
 * track.c
 *	  Starting, ending and checking the tracking of a table.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/xact.h"
#include "catalog/catalog.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/json.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "chain/log.h"
#include "chain/track/track.h"
#include "core/pg/args.h"
#include "core/pg/extension.h"
#include "primitives.h"

static compat_noreturn void
refuse_relation(int code, Oid relation, const char *problem, const char *hint)
{
	ereport(ERROR, (errcode(code),
					errmsg("argument \"relation\" names \"%s\", which %s",
						   get_rel_name(relation), problem),
					errhint("%s", hint)));
}

static void
require_table(Oid oid)
{
	char kind = get_rel_relkind(oid);

	if (kind != RELKIND_RELATION && kind != RELKIND_PARTITIONED_TABLE)
		refuse_relation(
			ERRCODE_WRONG_OBJECT_TYPE, oid, "is not a table",
			"Pass an ordinary or partitioned table. For a view, track the tables "
			"under it.");
}

/* A row has one chain, so of a table and its partitions only one may be tracked. */
static void
refuse_tracked_relatives(const List *members)
{
	Oid oid = linitial_oid(members);
	ListCell *cell;

	foreach (cell, members)
	{
		Tracking *other = registry_find_covering(lfirst_oid(cell));

		if (other != NULL && other->relation != oid)
			refuse_relation(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, oid,
							psprintf("shares its rows with tracked table \"%s\"",
									 get_rel_name(other->relation)),
							"Pass that table instead, or untrack it first.");
	}
}

static void
require_trackable(Oid oid)
{
	require_table(oid);
	if (get_rel_persistence(oid) == RELPERSISTENCE_TEMP)
		refuse_relation(ERRCODE_WRONG_OBJECT_TYPE, oid, "is temporary",
						"Track a table that outlasts the session.");
	if (IsCatalogRelationOid(oid) || get_rel_namespace(oid) == extension_schema())
		refuse_relation(ERRCODE_WRONG_OBJECT_TYPE, oid,
						"belongs to the server or to morphreg",
						"Track a table of your own.");
	if (triggers_miss_heirs(oid))
		refuse_relation(
			ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, oid, "other tables inherit from",
			"Part them with ALTER TABLE ... NO INHERIT, or use partitions.");
}

static void
name_chain(void *arg)
{
	Tracking *tracking = arg;
	Oid oid = tracking->relation;

	tracking->chain =
		psprintf(TABLE_CHAIN_PREFIX "%s",
				 quote_qualified_identifier(get_namespace_name(get_rel_namespace(oid)),
											get_rel_name(oid)));
}

/* A table takes over the chain of a namesake that was dropped or untracked. */
static Tracking *
new_tracking(Oid oid)
{
	Tracking *tracking = palloc0(sizeof(Tracking));
	Tracking *namesake;

	tracking->relation = oid;
	value_with_fixed_settings(true, name_chain, tracking);
	namesake = registry_find_chain(tracking->chain);
	if (namesake != NULL && namesake->is_active &&
		get_rel_name(namesake->relation) != NULL)
		refuse_relation(ERRCODE_DUPLICATE_OBJECT, oid,
						psprintf("has the former name of tracked table \"%s\"",
								 get_rel_name(namesake->relation)),
						"Untrack that table, or track this one under another name and "
						"rename it afterwards.");
	return tracking;
}

/* Brings the names up to date with what the table has become. */
static void
follow_columns(Tracking *tracking, Relation relation)
{
	Layout *layout = layout_make(relation, tracking);

	tracking->columns = tracking->omit = NIL;
	for (Column *column = layout->columns; column < layout->columns + layout->ncolumns;
		 column++)
	{
		tracking->columns = lappend(tracking->columns, column->name);
		if (column->is_omitted)
			tracking->omit = lappend(tracking->omit, column->name);
	}
	if (layout->split_by != NULL)
		tracking->split_by = layout->split_by->name;
}

static void
require_column(const Tracking *tracking, const char *argument, const char *name)
{
	if (!names_contain(tracking->columns, name))
		ereport(
			ERROR,
			(errcode(ERRCODE_UNDEFINED_COLUMN),
			 errmsg("argument \"%s\" names no stored column of \"%s\": \"%s\"",
					argument, get_rel_name(tracking->relation),
					bytes_to_cstring(bytes_clip(bytes_of_cstring(name), NAMEDATALEN))),
			 errhint("Pass the name as pg_attribute shows it, without quotes.")));
}

static void
check_columns(const Tracking *tracking, Relation relation)
{
	Layout *layout;
	bool has_key = false;
	ListCell *cell;

	if (tracking->split_by != NULL)
		require_column(tracking, "split_by", tracking->split_by);
	foreach (cell, tracking->omit)
		require_column(tracking, "omit", lfirst(cell));

	layout = layout_make(relation, tracking);
	for (Column *column = layout->columns; column < layout->columns + layout->ncolumns;
		 column++)
	{
		has_key |= column->is_key;
		if (column->is_omitted && (column->is_key || column == layout->split_by))
			reject_argument(
				"omit",
				psprintf("names the %s column \"%s\"",
						 column->is_key ? "key" : "split_by", column->name),
				"Every record shows that column. Leave it out of \"omit\".");
	}
	if (!has_key)
		refuse_relation(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, tracking->relation,
						"has no primary key, or a deferrable one",
						"Add a primary key that is not DEFERRABLE.");
}

static void
log_track(const Tracking *tracking, int64 nrecords)
{
	StringInfo entry = log_begin("track", bytes_of_cstring(tracking->chain));
	ListCell *cell;

	log_add_text(entry, "split_by", bytes_of_cstring(tracking->split_by));
	appendStringInfoString(entry, ", \"omit\": [");
	foreach (cell, tracking->omit)
	{
		if (foreach_current_index(cell) > 0)
			appendStringInfoString(entry, ", ");
		escape_json(entry, lfirst(cell));
	}
	appendStringInfoChar(entry, ']');
	log_add_int(entry, "records", nrecords);
	log_finish(entry);
}

/*
 * The transaction's own snapshot may be older than our lock.  It would miss the
 * baselines of a later chain_track(), and see no row of a table that was truncated or
 * rewritten.
 */
static Snapshot
push_latest_snapshot(void)
{
	CommandCounterIncrement();
	PushCopiedSnapshot(GetLatestSnapshot());
	return GetActiveSnapshot();
}

/*
 * Returns how many records it adds.  A NULL keeps what a tracked table has: forgetting
 * to repeat "omit" must not put a secret in the chain.
 */
int64
track_table(Oid oid, char *split_by, List *const *omit)
{
	List *members = layout_members(oid, ShareRowExclusiveLock);
	Relation relation;
	Tracking *tracking;
	int64 nrecords;

	require_trackable(oid);
	log_lock();
	refuse_tracked_relatives(members);
	tracking = registry_find(oid);
	if (tracking == NULL)
		tracking = new_tracking(oid);
	else if (!tracking->is_active)
		*tracking = (Tracking){.chain = tracking->chain, .relation = oid};
	tracking->is_active = true;

	relation = relation_open(oid, NoLock);
	follow_columns(tracking, relation);
	if (split_by != NULL)
		tracking->split_by = split_by[0] != '\0' ? split_by : NULL;
	if (omit != NULL)
		tracking->omit = *omit;
	check_columns(tracking, relation);
	relation_close(relation, NoLock);

	registry_store(tracking);
	triggers_create(members);

	nrecords = compare_and_record(tracking, push_latest_snapshot());
	PopActiveSnapshot();
	log_track(tracking, nrecords);
	return nrecords;
}

/* False if it was not tracked.  The registry keeps its chain's name. */
bool
untrack_table(Oid oid)
{
	List *members = layout_members(oid, AccessExclusiveLock);
	Tracking *tracking;

	require_table(oid);
	log_lock();
	refuse_tracked_relatives(members);
	triggers_drop(members);
	tracking = registry_find(oid);
	if (tracking == NULL || !tracking->is_active)
		return false;

	tracking->is_active = false;
	registry_store(tracking);
	log_finish(log_begin("untrack", bytes_of_cstring(tracking->chain)));
	return true;
}

static const char *
layout_problem(const Tracking *tracking)
{
	Relation relation = relation_open(tracking->relation, NoLock);
	const char *problem = layout_make(relation, tracking)->problem;

	relation_close(relation, NoLock);
	return problem;
}

/* The rows of a table that is not tracked are none of an auditor's business. */
void
check_table(Oid oid, ProblemVisitor report, void *arg)
{
	List *members = layout_members(oid, AccessShareLock);
	Tracking *tracking;
	bool has_layout;

	require_table(oid);
	tracking = registry_find_covering(oid);
	if (tracking != NULL && tracking->relation != oid)
		refuse_tracked_relatives(members);

	has_layout = tracking != NULL && layout_problem(tracking) == NULL;
	if (!has_layout || !triggers_are_in_force(members))
		report("not_tracking", NO_BYTES, arg);
	if (has_layout)
	{
		compare_and_report(tracking, push_latest_snapshot(), report, arg);
		PopActiveSnapshot();
	}
}

/* Anyone may call check_install(), so it keeps no lock on a tracked table. */
static void
inspect_tracked_tables(StringInfo faults)
{
	List *all = registry_all();
	ListCell *cell;

	foreach (cell, all)
	{
		const Tracking *tracking = lfirst(cell);
		List *members;
		ListCell *member;

		if (!tracking->is_active ||
			!ConditionalLockRelationOid(tracking->relation, AccessShareLock))
			continue;
		members = layout_members(tracking->relation, AccessShareLock);
		if (get_rel_name(tracking->relation) != NULL &&
			(!triggers_are_in_force(members) || layout_problem(tracking) != NULL))
			appendStringInfo(
				faults,
				" Changes to \"%s\" are not being recorded. Run "
				"morphreg.chain_check_table() on it, and then morphreg.chain_track().",
				get_rel_name(tracking->relation));
		foreach (member, members)
			UnlockRelationOid(lfirst_oid(member), AccessShareLock);
	}
}

void
tracking_init(void)
{
	registry_table.inspect = inspect_tracked_tables;
	own_table_register(&registry_table);
	capture_init();
}
