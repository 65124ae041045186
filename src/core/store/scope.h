/*
 * scope.h
 *	  Entering a database's share of memory, and learning that it has been dropped.
 */
#ifndef MORPHREG_SCOPE_H
#define MORPHREG_SCOPE_H

#include "core/pg/extension.h"

extern Scope enter_scope(void);
extern void recheck_scope(void);
extern bool scope_was_dropped(Scope scope);
extern void announce_drop(Scope pattern);

#endif
