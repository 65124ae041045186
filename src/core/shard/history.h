/*
 * history.h
 *	  The table shard_history: what has been imported, and how often it had moved.
 */
#ifndef MORPHREG_SHARD_HISTORY_H
#define MORPHREG_SHARD_HISTORY_H

#include "core/shard/move.h"

#define GONE_KIND "gone"

/* How an item stands to whatever this server has, or had, under its id. */
typedef enum Descent
{
	ITEM_IS_OLD,	 /* we have imported it, or a later one */
	ITEM_IS_REVISED, /* we have imported another that had moved as often */
	ITEM_IS_NEW,	 /* its first move: ours would be another thing altogether */
	ITEM_RETURNS	 /* ours would be what it left behind */
} Descent;

extern void history_init(void);
extern NewItem *history_begin_item(const Mover *mover, Bytes name, const pg_uuid_t *id);
extern Descent history_note(const ShardItem *item, const Mover *mover,
							TimestampTz until);
extern void history_export_gone(Move *move);
extern void history_purge(Move *move);

#endif
