/*
 * standby.h
 *	  Commits that the synchronous standby has yet to confirm.
 */
#ifndef MORPHREG_STANDBY_H
#define MORPHREG_STANDBY_H

#include "access/xlogdefs.h"
#include "datatype/timestamp.h"

extern void standby_init(void);
extern XLogRecPtr unconfirmed_commit(void);
extern bool standby_has(XLogRecPtr position);
extern TimestampTz writes_began_at(void);
extern bool may_be_unconfirmed(TimestampTz committed_at);

#endif
