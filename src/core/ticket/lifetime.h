/*
 * lifetime.h
 *	  The tickets and guards that end with this backend's transaction or connection.
 */
#ifndef MORPHREG_LIFETIME_H
#define MORPHREG_LIFETIME_H

#include "core/ticket/ticket.h"

extern void lifetime_init(void);
extern TicketRequest new_ticket_request(Store *store, Scope scope, Lifetime lifetime,
										Duration lease);
extern TicketRequest arg_ticket_request(FunctionCallInfo fcinfo, int lease_arg,
										Store *store, Scope scope);
extern void end_connection_tickets(void);

extern void guard_ticket(Ticket *ticket);
extern bool guarded_by_others(const TicketSet *set);

#endif
