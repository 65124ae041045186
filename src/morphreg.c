/*
 * morphreg.c
 *	  Start-up.
 *
 * The library also loads without preload, quietly: chains and the pure functions
 * work, and the rest raise an error when called.
 */
#include "postgres.h"

#include "fmgr.h"
#include "miscadmin.h"
#include "utils/guc.h"

#include "core/admin/lifecycle.h"
#include "core/pg/txn.h"
#include "core/store/shmem.h"
#include "primitives.h"

PG_MODULE_MAGIC;

extern PGDLLEXPORT void _PG_init(void);

void
_PG_init(void)
{
	txn_init();
	chain_init();
	if (!process_shared_preload_libraries_in_progress)
		return;

	shmem_init();
	lifecycle_init();
	directory_init();
	ring_init();
	idempotency_init();
	pool_init();
	MarkGUCPrefixReserved("morphreg");
}
