/*
 * handle.h
 *	  Records found by number, whichever partition they are in.
 */
#ifndef MORPHREG_HANDLE_H
#define MORPHREG_HANDLE_H

#include "core/store/walk.h"

typedef enum HandleKind
{
	HANDLE_TICKET,
	HANDLE_RECORD
} HandleKind;

/* Changed only with both the partition's lock and the bucket's spinlock. */
typedef struct Handle
{
	CHAINED_FIELDS(id);
	uint8 kind;
	uint8 store;
	uint8 partition;
} Handle;

/* With the partition locked. */
extern void handle_add(Partition *part, Handle *handle, HandleKind kind, uint64 id);
extern void handle_remove(Partition *part, Handle *handle);
extern void handle_move(Partition *to, Handle *handle);
extern Handle *handle_find(Partition *part, HandleKind kind, uint64 id);

/* With none locked. */
extern Handle *handle_lock(Store *store, HandleKind kind, uint64 id, Partition **part);
extern void walk_handles(Store *store, HandleKind kind, Walker walker);

#endif
