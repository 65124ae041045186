/*
 * touch_log.h
 *	  One ring's uncommitted touches, in call order.
 */
#ifndef MORPHREG_TOUCH_LOG_H
#define MORPHREG_TOUCH_LOG_H

#include "ring/forgotten.h"
#include "ring/replay.h"

typedef struct Touch
{
	int64 order; /* among all of this backend's touches */
	TimestampTz called_at;
	uint16 id_len;
	int16 name_len; /* -1 for NULL */
	uint8 flags;
	char text[FLEXIBLE_ARRAY_MEMBER]; /* the id, then the name */
} Touch;

/* A zeroed log is empty.  It lives in TopTransactionContext. */
typedef struct TouchLog
{
	char *data;
	size_t used;
	size_t size;
	int ntouches;
	bool starts_empty; /* all that the ring had before will have been evicted */
} TouchLog;

static inline Reference
touch_reference(const Touch *touch)
{
	Reference reference = {bytes_of(touch->text, touch->id_len), NO_BYTES,
						   touch->called_at};

	if (touch->name_len >= 0)
		reference.name = bytes_of(touch->text + touch->id_len, touch->name_len);
	return reference;
}

extern Touch *touch_log_next(const TouchLog *log, Touch *previous);
extern void touch_log_prefetch(const TouchLog *log);
extern size_t touch_log_append(TouchLog *log, const Reference *reference, int flags,
							   int64 order);
extern void touch_log_replay(const TouchLog *log, Replay *replay);
extern void touch_log_append_replay(TouchLog *log, Replay *replay);
extern void touch_log_compact(TouchLog *log);
extern size_t touch_log_drop_ids(TouchLog *log, Bytes id, const Forgotten *others);
extern size_t touch_log_drop_oldest(TouchLog *log, size_t max_bytes);
extern void touch_log_free(TouchLog *log);

#endif
