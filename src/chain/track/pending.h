/*
 * pending.h
 *	  This transaction's changes to tracked tables, and their way into the chains.
 */
#ifndef MORPHREG_TRACK_PENDING_H
#define MORPHREG_TRACK_PENDING_H

#include "chain/track/spool.h"

/* pending.c */
extern void pending_add(const Change *change);
extern void pending_each(ChangeVisitor visit, void *arg);
extern void pending_note_emptied(Oid relation);
extern bool pending_is_emptied(Oid relation);

/* commit.c */
extern void commit_changes(const Spool *spool, bool is_single);

#endif
