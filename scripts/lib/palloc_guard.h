/*
 * palloc_guard.h
 *	  Lets AddressSanitizer see morphreg's palloc calls; for test-sanitize only.
 *
 * palloc carves small chunks out of large blocks, where the sanitizer cannot
 * tell one from the next. A chunk over ALLOCSET_SEPARATE_THRESHOLD gets a malloc
 * block to itself, so pad every request to that size and poison the padding.
 * Overruns, and uses after pfree or a context reset, are then reported.
 */
#ifndef MORPHREG_PALLOC_GUARD_H
#define MORPHREG_PALLOC_GUARD_H

#include "postgres.h"

#include <sanitizer/asan_interface.h>

#include "utils/memutils.h"

static inline void *
guarded_alloc(MemoryContext context, Size size, int flags)
{
	Size padded = Max(size, ALLOCSET_SEPARATE_THRESHOLD + 1);
	char *chunk = MemoryContextAllocExtended(context, padded, flags);

	if (chunk != NULL)
		ASAN_POISON_MEMORY_REGION(chunk + size, padded - size);
	return chunk;
}

#define palloc(size) guarded_alloc(CurrentMemoryContext, size, 0)
#define palloc0(size) guarded_alloc(CurrentMemoryContext, size, MCXT_ALLOC_ZERO)
#define MemoryContextAlloc(context, size) guarded_alloc(context, size, 0)
#define MemoryContextAllocZero(context, size)                                          \
	guarded_alloc(context, size, MCXT_ALLOC_ZERO)

#endif
