/*
 * ticket.h
 *	  Tickets that hold a record in shared memory.
 */
#ifndef MORPHREG_TICKET_H
#define MORPHREG_TICKET_H

#include "core/store/handle.h"

#define TICKET_SECRET_BYTES 16

typedef enum Lifetime
{
	LIFETIME_CONNECTION,
	LIFETIME_TRANSACTION,
	LIFETIME_LEASE
} Lifetime;

typedef enum TicketState
{
	TICKET_LIVE,
	TICKET_RETURNED, /* given back, or its transaction committed */
	TICKET_LOST		 /* lapsed, rolled back, disconnected or evicted */
} TicketState;

/* A member of the record that tickets hold.  Guarded by its partition's lock. */
typedef struct Holders
{
	dlist_head tickets; /* with ended ones that a guard keeps */
	uint32 live;
	uint32 guarded;
} Holders;

/* Guarded by the partition's lock; the backend fields also by that backend's mutex. */
typedef struct Ticket
{
	Handle handle;
	uint8 secret[TICKET_SECRET_BYTES];
	Scope scope;
	Holders *holders;
	dlist_node holders_link;
	Timer lease;
	dlist_node backend_link;
	int32 backend; /* whose list it is on, or -1 */
	SubTransactionId subxid;
	uint32 guards; /* open transactions that guard it */
	uint8 lifetime;
	uint8 state;
	uint8 role; /* the primitive's own */
} Ticket;

/* What a ticket's text encodes. */
typedef struct TicketKey
{
	uint64 id;
	uint8 secret[TICKET_SECRET_BYTES];
} TicketKey;

/* Everything about a new ticket that can fail, done before any lock is taken. */
typedef struct TicketRequest
{
	TicketKey key;
	Scope scope;
	Lifetime lifetime;
	Duration lease;
	char *text;
} TicketRequest;

extern TicketRequest arg_ticket_request(FunctionCallInfo fcinfo, int lease_arg,
										Store *store, Scope scope);
extern Bytes arg_ticket(FunctionCallInfo fcinfo, int n);
extern Ticket *ticket_lock(Store *store, Scope scope, Bytes text, Partition **part);

/* With the partition locked. */
extern void ticket_issue(Partition *part, Ticket *ticket, const TicketRequest *request,
						 Holders *holders);
extern void ticket_renew(Partition *part, Ticket *ticket, Duration lease);
extern void ticket_end(Partition *part, Ticket *ticket, TicketState state);
extern void ticket_lapse(Partition *part, Timer *lease);
extern void ticket_add_guard(Ticket *ticket);
extern void ticket_drop_guard(Partition *part, Ticket *ticket);
extern void ticket_move(Partition *from, Partition *to, Ticket *ticket,
						Holders *holders);
extern void holders_evict(Partition *part, Holders *holders);

#endif
