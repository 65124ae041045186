/*
 * holding.h
 *	  Durable leases as items.
 *
 * A holding is a record with all its tickets, or a ticket that has no record.
 */
#ifndef MORPHREG_SHARD_HOLDING_H
#define MORPHREG_SHARD_HOLDING_H

#include "core/lease/lease.h"
#include "core/shard/move.h"

typedef struct HoldingType
{
	const Mover *mover;
	const LeaseType *leases;

	/* Could the primitive have written this row? */
	bool (*is_valid)(const LeaseRow *row);

	/*
	 * With nothing locked: clears memory of what stands in the row's way.  If that may
	 * not go, it changes nothing, and returns a sentence that says why.
	 */
	const char *(*make_way)(Scope scope, const LeaseRow *row);
} HoldingType;

extern void holdings_export(const HoldingType *type, Move *move);
extern void holdings_purge(const HoldingType *type, Move *move);
extern bool holding_exists(const HoldingType *type, Move *move, Bytes name,
						   const LeaseId *id);
extern void holding_import(const HoldingType *type, const ShardItem *item);
extern void holding_remove(const HoldingType *type, const ShardItem *item);
extern bool record_was_deleted(Store *store, Scope scope, int64 id);
extern void holdings_record_id_limit(Bytes primitive, int64 limit);

#endif
