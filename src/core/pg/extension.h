/*
 * extension.h
 *	  The extension as installed in this database.
 */
#ifndef MORPHREG_EXTENSION_H
#define MORPHREG_EXTENSION_H

#include "core/pg/compat.h"

#define EXTENSION_NAME "morphreg"

/*
 * Whose state it is: the database's OID and the extension's.  With the latter, a
 * re-created extension starts empty even on a standby, which sees no drop.
 */
typedef uint64 Scope;

static inline Scope
make_scope(Oid database, Oid extension)
{
	return (uint64) database << 32 | extension;
}

static inline Oid
scope_database(Scope scope)
{
	return (Oid) (scope >> 32);
}

/* A pattern with no extension OID covers its whole database. */
static inline bool
scope_is_database(Scope pattern)
{
	return (Oid) pattern == InvalidOid;
}

static inline bool
scope_matches(Scope pattern, Scope scope)
{
	return pattern == scope || pattern == make_scope(scope_database(scope), InvalidOid);
}

extern bool extension_exists(void);
extern compat_noreturn void report_not_installed(void);
extern Scope current_scope(void);
extern Oid extension_schema(void);
extern void require_primary(const char *what);
extern void require_writable(const char *what);

#endif
