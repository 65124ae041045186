/*
 * touch_log.c
 *	  One ring's uncommitted touches, in call order.
 *
 * They lie end to end in one buffer.  A statement may touch thousands of rings in turn,
 * and following a list through all that memory would take most of its time.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "ring/touch_log.h"

static size_t
touch_size(size_t id_len, size_t name_len)
{
	return MAXALIGN(offsetof(Touch, text) + id_len + name_len);
}

static size_t
stored_size(const Touch *touch)
{
	return touch_size(touch->id_len, Max(touch->name_len, 0));
}

Reference
touch_reference(const Touch *touch)
{
	Reference reference = {bytes_of(touch->text, touch->id_len), NO_BYTES,
						   touch->called_at};

	if (touch->name_len >= 0)
		reference.name = bytes_of(touch->text + touch->id_len, touch->name_len);
	return reference;
}

/* The first if previous is NULL, and NULL after the last. */
Touch *
touch_log_next(const TouchLog *log, Touch *previous)
{
	size_t offset =
		previous ? (char *) previous - log->data + stored_size(previous) : 0;

	return offset < log->used ? (Touch *) (log->data + offset) : NULL;
}

static void
resize(TouchLog *log, size_t size)
{
	log->data = log->data ? repalloc_huge(log->data, size)
						  : MemoryContextAllocHuge(TopTransactionContext, size);
	log->size = size;
}

/* Returns how many bytes it took. */
size_t
touch_log_append(TouchLog *log, const Reference *reference, int flags, int64 order)
{
	size_t size = touch_size(reference->id.len, reference->name.len);
	Touch *touch;

	if (log->data == NULL || log->used + size > log->size)
		resize(log, 2 * log->used + size);
	touch = (Touch *) (log->data + log->used);
	touch->order = order;
	touch->called_at = reference->touched_at;
	touch->flags = flags;
	touch->id_len = reference->id.len;
	touch->name_len = (int16) (reference->name.data ? (int) reference->name.len : -1);
	memcpy(touch->text, reference->id.data, reference->id.len);
	if (reference->name.data)
		memcpy(touch->text + touch->id_len, reference->name.data, reference->name.len);
	log->used += size;
	log->ntouches++;
	return size;
}

void
touch_log_replay(const TouchLog *log, Replay *replay)
{
	for (Touch *touch = NULL; (touch = touch_log_next(log, touch)) != NULL;)
	{
		Reference reference = touch_reference(touch);

		replay_touch(replay, &reference, touch->flags, touch->order);
	}
}

/* Leaves one touch for each id that the ring will keep. */
void
touch_log_compact(TouchLog *log)
{
	Replay *replay = replay_create(log->ntouches);
	TouchLog kept = {0};
	dlist_iter iter;

	touch_log_replay(log, replay);
	dlist_foreach (iter, &replay->slots)
	{
		ReplaySlot *slot = dlist_container(ReplaySlot, link, iter.cur);

		/* In their new order, one could push out a later one, and lose its name. */
		int flags = dlist_has_next(&replay->slots, iter.cur) ? TOUCH_NO_TRIM : 0;

		if (slot->name_is_final)
			flags |= TOUCH_SETS_NAME;
		touch_log_append(&kept, &slot->reference, flags, slot->order);
	}
	pfree(replay);
	touch_log_free(log);
	*log = kept;
}

/* Returns how many bytes went. */
size_t
touch_log_drop_id(TouchLog *log, Bytes id)
{
	size_t end = log->used;

	log->used = 0;
	for (size_t offset = 0, size; offset < end; offset += size)
	{
		Touch *touch = (Touch *) (log->data + offset);

		size = stored_size(touch);
		if (bytes_equal(touch_reference(touch).id, id))
			log->ntouches--;
		else
		{
			memmove(log->data + log->used, touch, size);
			log->used += size;
		}
	}
	return end - log->used;
}

void
touch_log_drop_older_half(TouchLog *log)
{
	size_t dropped = 0;

	for (; dropped < log->used / 2; log->ntouches--)
		dropped += stored_size((Touch *) (log->data + dropped));
	log->used -= dropped;
	memmove(log->data, log->data + dropped, log->used);
}

void
touch_log_free(TouchLog *log)
{
	if (log->data != NULL)
		pfree(log->data);
}
