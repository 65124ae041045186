/*
 * sorter.h
 *	  Sorting values by a key of bytes, within work_mem.
 */
#ifndef MORPHREG_TRACK_SORTER_H
#define MORPHREG_TRACK_SORTER_H

#include "core/pg/bytes.h"

typedef struct Sorter Sorter;

extern Sorter *sorter_begin(void);
extern void sorter_add(Sorter *sorter, Bytes key, Bytes value);
extern bool sorter_next(Sorter *sorter, Bytes *key, Bytes *value);
extern void sorter_end(Sorter *sorter);

#endif
