/*
 * shmem.c
 *	  Requesting and setting up shared memory.
 */
#include "postgres.h"

#include "storage/ipc.h"
#include "storage/shmem.h"

#include "core/store/shmem.h"
#include "core/store/store.h"

#define ID_TRANCHE "morphreg_ids"

SharedBase *shared_base = NULL;

static shmem_request_hook_type next_request_hook;
static shmem_startup_hook_type next_startup_hook;

static Size
base_size(void)
{
	return add_size(offsetof(SharedBase, backends),
					mul_size(MaxBackends, sizeof(PaddedBackendSlot)));
}

static void
request_memory(void)
{
	if (next_request_hook)
		next_request_hook();

	RequestAddinShmemSpace(base_size());
	RequestNamedLWLockTranche(ID_TRANCHE, 1);
	for (int i = 0; i < nstores; i++)
		store_request_memory(stores[i]);
}

static void
create_base(void)
{
	memset(shared_base, 0, base_size());
	if (!pg_strong_random(&shared_base->hash_seed, sizeof(shared_base->hash_seed)))
		elog(ERROR, "could not generate a hash seed");

	shared_base->id_lock = &GetNamedLWLockTranche(ID_TRANCHE)->lock;
	pg_atomic_init_u32(&shared_base->ids_seeded, false);
	pg_atomic_init_u64(&shared_base->id_limit, 0);
	pg_atomic_init_u64(&shared_base->next_id, 0);

	for (int i = 0; i < MaxBackends; i++)
	{
		SpinLockInit(&backend_slot(i)->mutex);
		pg_atomic_init_u64(&backend_slot(i)->scope, 0);
		dlist_init(&backend_slot(i)->fresh_tickets);
		dlist_init(&backend_slot(i)->held_tickets);
	}
}

static void
attach_memory(void)
{
	bool found;

	if (next_startup_hook)
		next_startup_hook();

	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	shared_base = ShmemInitStruct("morphreg", base_size(), &found);
	if (!found)
		create_base();
	for (int i = 0; i < nstores; i++)
		store_attach_memory(stores[i]);
	LWLockRelease(AddinShmemInitLock);
}

void
shmem_init(void)
{
	next_request_hook = shmem_request_hook;
	shmem_request_hook = request_memory;
	next_startup_hook = shmem_startup_hook;
	shmem_startup_hook = attach_memory;
}

/* The setting's present value is not shown: not every role may read it. */
char *
preload_hint(void)
{
	const char *others = shared_preload_libraries_string;

	return psprintf("Add the line shared_preload_libraries = 'morphreg' to "
					"postgresql.conf%s, and restart the server.",
					others && others[0] ? " (keep the libraries listed there now, "
										  "separated by commas)"
										: "");
}

void
require_preload(void)
{
	if (unlikely(shared_base == NULL))
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("morphreg is not in \"shared_preload_libraries\""),
						errhint("%s", preload_hint())));
}
