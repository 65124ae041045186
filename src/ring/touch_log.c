/*
 * touch_log.c
 *	  One ring's uncommitted touches, in call order.
 *
 * They lie end to end in one buffer.  A statement may touch thousands of rings in turn,
 * and following a list through all that memory would take most of its time.
 */
#include "postgres.h"

#include "port/pg_bitutils.h"
#include "utils/memutils.h"

#include "ring/touch_log.h"

#define SMALLEST_GROWN_LOG 512

/* The processor reads ahead by itself through a longer log. */
#define PREFETCHED_BYTES 2048
#define PREFETCH_STEP 64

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

/* The first if previous is NULL, and NULL after the last. */
Touch *
touch_log_next(const TouchLog *log, Touch *previous)
{
	size_t offset =
		previous ? (char *) previous - log->data + stored_size(previous) : 0;

	return offset < log->used ? (Touch *) (log->data + offset) : NULL;
}

/* For a log that is about to be read. */
void
touch_log_prefetch(const TouchLog *log)
{
	for (size_t i = 0; i < Min(log->used, PREFETCHED_BYTES); i += PREFETCH_STEP)
		compat_prefetch(log->data + i);
}

/*
 * Most logs get one touch.  The others grow in few steps, each of which fills its
 * chunk: when many grow side by side, nothing reuses the chunks that they leave.
 */
static void
grow(TouchLog *log, size_t needed)
{
	size_t size =
		log->data ? pg_nextpower2_size_t(Max(needed, SMALLEST_GROWN_LOG)) : needed;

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
		grow(log, log->used + size);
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

/*
 * Appends one touch for each id that is left in a replay.
 *
 * The ring is trimmed only after the last of them.  Otherwise an early one could push
 * out a committed id that a later one touches, and that id would lose its name.
 */
void
touch_log_append_replay(TouchLog *log, Replay *replay)
{
	dlist_iter iter;

	dlist_foreach (iter, &replay->slots)
	{
		ReplaySlot *slot = dlist_container(ReplaySlot, link, iter.cur);
		int flags = dlist_has_next(&replay->slots, iter.cur) ? TOUCH_NO_TRIM : 0;

		if (slot->name_is_final)
			flags |= TOUCH_SETS_NAME;
		touch_log_append(log, &slot->reference, flags, slot->order);
	}
}

/* Leaves one touch for each id that the ring will keep. */
void
touch_log_compact(TouchLog *log)
{
	Replay *replay = replay_create(log->ntouches);
	TouchLog kept = {.starts_empty = log->starts_empty};

	touch_log_replay(log, replay);
	touch_log_append_replay(&kept, replay);
	pfree(replay);
	touch_log_free(log);
	*log = kept;
}

/* Either of "id" and "others" may be absent.  Returns how many bytes went. */
size_t
touch_log_drop_ids(TouchLog *log, Bytes id, const Forgotten *others)
{
	size_t end = log->used;

	log->used = 0;
	for (size_t offset = 0, size; offset < end; offset += size)
	{
		Touch *touch = (Touch *) (log->data + offset);
		Bytes touched = touch_reference(touch).id;

		size = stored_size(touch);
		if (bytes_equal(touched, id) ||
			(others != NULL && forgotten_covers(others, touched, touch->order)))
			log->ntouches--;
		else
		{
			memmove(log->data + log->used, touch, size);
			log->used += size;
		}
	}
	return end - log->used;
}

/* What the ring had before them is older still, and goes too.  Returns the bytes. */
size_t
touch_log_drop_oldest(TouchLog *log, size_t max_bytes)
{
	size_t dropped = 0;

	for (Touch *touch = NULL; (touch = touch_log_next(log, touch)) != NULL;)
	{
		if (dropped + stored_size(touch) > max_bytes)
			break;
		dropped += stored_size(touch);
		log->ntouches--;
	}
	log->used -= dropped;
	if (dropped > 0)
		memmove(log->data, log->data + dropped, log->used);
	log->starts_empty = true;
	return dropped;
}

void
touch_log_free(TouchLog *log)
{
	if (log->data != NULL)
		pfree(log->data);
}
