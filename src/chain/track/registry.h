/*
 * registry.h
 *	  Which table has which chain: morphreg.tracked_tables.
 */
#ifndef MORPHREG_TRACK_REGISTRY_H
#define MORPHREG_TRACK_REGISTRY_H

#include "core/pg/table.h"

/* Lists are of column names. */
typedef struct Tracking
{
	char *chain;
	Oid relation;
	bool is_active; /* false after chain_untrack() */
	char *split_by; /* or NULL */
	List *omit;
	List *columns; /* all that the table had at the last chain_track() */
} Tracking;

extern TableSpec registry_table;

extern Tracking *registry_find(Oid relation);
extern Tracking *registry_find_chain(const char *chain);
extern Tracking *registry_find_covering(Oid relation);
extern List *registry_all(void);
extern void registry_store(const Tracking *tracking);

extern List *names_of_array(Datum array);
extern bool names_contain(const List *names, const char *name);

#endif
