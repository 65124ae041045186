/*
 * morphreg.c
 *	  Start-up.
 */
#include "postgres.h"

#include "fmgr.h"

#include "primitives.h"

PG_MODULE_MAGIC;

extern PGDLLEXPORT void _PG_init(void);

void
_PG_init(void)
{
	chain_init();
}
