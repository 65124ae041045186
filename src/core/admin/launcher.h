/*
 * launcher.h
 *	  Background workers that remove expired receipts.
 */
#ifndef MORPHREG_LAUNCHER_H
#define MORPHREG_LAUNCHER_H

#include "datatype/timestamp.h"

extern void sweeper_init(void);
extern void sweeper_expect(TimestampTz expiry);

extern PGDLLEXPORT void morphreg_launcher_main(Datum arg);
extern PGDLLEXPORT void morphreg_sweeper_main(Datum arg);

#endif
