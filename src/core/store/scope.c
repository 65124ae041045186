/*
 * scope.c
 *	  Entering a database's share of memory, and learning that it has been dropped.
 *
 * Calls on memory take no lock that DROP EXTENSION would wait for, and a backend reads
 * the catalogs' invalidations only now and then.  So the drop tells it directly, or it
 * would go on making records that nothing can reach.
 */
#include "postgres.h"

#include "tcop/utility.h"

#include "core/store/scope.h"
#include "core/store/shmem.h"

/* The scope of this backend's latest call. */
static Scope entered = 0;

/* An earlier one, in which the open transaction may still have work. */
static Scope last_dropped = 0;

/* The checks that open every call on a database's memory. */
Scope
enter_scope(void)
{
	Scope scope;

	require_preload();

	/* Reached through a wrapper that is wrongly marked PARALLEL SAFE. */
	PreventCommandIfParallelMode("morphreg functions");

	scope = current_scope();
	if (scope != entered)
	{
		if (pg_atomic_exchange_u64(&my_backend_slot()->scope, scope) != entered)
			last_dropped = entered;
		entered = scope;
	}
	recheck_scope();
	return scope;
}

/* For a call that has slept, or waited for a lock. */
void
recheck_scope(void)
{
	if (unlikely(scope_was_dropped(entered)))
		report_not_installed();
}

/* For work that was put off until the commit.  Cannot fail. */
bool
scope_was_dropped(Scope scope)
{
	if (scope != entered)
		return scope == last_dropped;
	return pg_atomic_read_u64(&my_backend_slot()->scope) != scope;
}

/* Call it before the purge, which wakes the sleepers. */
void
announce_drop(Scope pattern)
{
	for (int i = 0; i < MaxBackends; i++)
	{
		pg_atomic_uint64 *slot = &backend_slot(i)->scope;
		Scope scope = pg_atomic_read_u64(slot);

		if (scope_matches(pattern, scope))
			pg_atomic_compare_exchange_u64(slot, &scope, 0);
	}
}
