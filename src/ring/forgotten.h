/*
 * forgotten.h
 *	  Ids that were forgotten, but whose pending touches have yet to be dropped.
 */
#ifndef MORPHREG_FORGOTTEN_H
#define MORPHREG_FORGOTTEN_H

#include "core/store/name.h"

/* NULL is an empty set. */
typedef struct Forgotten
{
	MemoryContext context; /* holds all of it */
	NameMap *ids;
	int ncalls; /* of forgotten_add() */
} Forgotten;

extern void forgotten_add(Forgotten **set, Bytes id, int64 last_order);
extern bool forgotten_covers(const Forgotten *set, Bytes id, int64 order);
extern void forgotten_free(Forgotten **set);

#endif
