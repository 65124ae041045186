/*
 * wait.h
 *	  Waiting in line for one record to change.
 */
#ifndef MORPHREG_WAIT_H
#define MORPHREG_WAIT_H

#include "core/store/entry.h"

/* As the time of a change: it has happened. */
#define AT_ONCE DT_NOBEGIN

extern void wait_init(void);
extern TimestampTz wait_deadline(Duration wait);
extern void sleep_until(Store *store, TimestampTz deadline);

/* With the partition locked. */
extern void unlock_and_sleep(Partition *part, TimestampTz deadline);
extern void wake_backend(int backend, TimestampTz when);

extern bool join_line(Partition *part, const HashedName *name);
extern void leave_line(Partition *part);
extern void wake_line(Partition *part, const Entry *entry, TimestampTz when,
					  bool everyone);

/* Has the first in line for the entry's name look again by that time. */
static inline void
wake_first(Partition *part, const Entry *entry, TimestampTz when)
{
	if (!dlist_is_empty(&part->waiters))
		wake_line(part, entry, when, false);
}

static inline void
wake_all(Partition *part, const Entry *entry)
{
	if (!dlist_is_empty(&part->waiters))
		wake_line(part, entry, AT_ONCE, true);
}

#endif
