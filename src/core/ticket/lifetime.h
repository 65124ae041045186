/*
 * lifetime.h
 *	  The tickets and guards that end with this backend's transaction or connection.
 */
#ifndef MORPHREG_LIFETIME_H
#define MORPHREG_LIFETIME_H

#include "core/ticket/ticket.h"

extern void holdings_prepare(void);
extern void holding_add(Ticket *ticket);
extern void holding_remove(Ticket *ticket);

extern bool guard_ticket(Store *store, Scope scope, Bytes text);
extern bool guarded_by_others(Holders *holders);

extern bool holdings_depend_on_commit(void);
extern void holdings_commit(void);
extern void holdings_roll_back(SubTransactionId aborted);
extern void holdings_end_session(void);

#endif
