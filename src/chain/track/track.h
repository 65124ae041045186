/*
 * track.h
 *	  Tracked tables: every change to one becomes a record of its chains.
 *
 * Triggers turn each changed row into a record's content (capture.c, layout.c), which
 * waits in a spool (pending.c) until the transaction commits (commit.c).
 */
#ifndef MORPHREG_TRACK_H
#define MORPHREG_TRACK_H

#include "commands/trigger.h"

#include "chain/track/layout.h"

/* "key" is JSON text, or NULL. */
typedef void (*ProblemVisitor)(const char *problem, Bytes key, void *arg);

/* capture.c */
extern void capture_init(void);
extern void capture(const TriggerData *event);

/* triggers.c.  "members" are a locked table and its partitions. */
extern bool triggers_miss_heirs(Oid oid);
extern bool triggers_are_in_force(const List *members);
extern void triggers_create(const List *members);
extern void triggers_drop(const List *members);

/* compare.c */
extern int64 compare_and_record(const Tracking *tracking, Snapshot snapshot);
extern void compare_and_report(const Tracking *tracking, Snapshot snapshot,
							   ProblemVisitor report, void *arg);

/* track.c.  The caller has locked the table. */
extern int64 track_table(Oid oid, char *split_by, List *const *omit);
extern bool untrack_table(Oid oid);
extern void check_table(Oid oid, ProblemVisitor report, void *arg);

#endif
