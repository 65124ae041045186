/*
 * shmem.h
 *	  Shared memory that belongs to no one primitive.
 */
#ifndef MORPHREG_SHMEM_H
#define MORPHREG_SHMEM_H

#include "lib/ilist.h"
#include "port/atomics.h"
#include "storage/latch.h"
#include "storage/lwlock.h"
#include "storage/spin.h"

#include "core/pg/compat.h"

/* What others need to know of one backend. */
typedef struct BackendSlot
{
	slock_t mutex;			  /* guards the two lists */
	dlist_head fresh_tickets; /* taken by the open transaction, oldest first */
	dlist_head held_tickets;  /* taken earlier, to end with the connection */
	uint64 ntickets;		  /* ever taken in this slot; its owner's alone */
	pg_atomic_uint64 scope;	  /* that it last entered; 0 once that is dropped */

	/* Guarded by the lock of the partition that the backend waits in. */
	dlist_node wait_link;
	uint64 wait_channel;
	Latch *latch;
} BackendSlot;

typedef union PaddedBackendSlot
{
	BackendSlot slot;
	char pad[PG_CACHE_LINE_SIZE];
} PaddedBackendSlot;

typedef struct SharedBase
{
	uint64 hash_seed; /* constant */

	/* See ids.c. */
	LWLock *id_lock;
	pg_atomic_uint32 ids_seeded;
	pg_atomic_uint64 id_limit;
	pg_atomic_uint64 next_id pg_attribute_aligned(PG_CACHE_LINE_SIZE);

	PaddedBackendSlot
		backends[FLEXIBLE_ARRAY_MEMBER] pg_attribute_aligned(PG_CACHE_LINE_SIZE);
} SharedBase;

/* NULL unless the library was preloaded. */
extern SharedBase *shared_base;

static inline BackendSlot *
backend_slot(int backend)
{
	return &shared_base->backends[backend].slot;
}

static inline BackendSlot *
my_backend_slot(void)
{
	return backend_slot(compat_my_backend());
}

extern void shmem_init(void);
extern char *preload_hint(void);
extern void require_preload(void);

#endif
