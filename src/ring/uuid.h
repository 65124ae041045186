/*
 * uuid.h
 *	  UUIDs as applications write them.
 */
#ifndef MORPHREG_UUID_H
#define MORPHREG_UUID_H

#include "core/pg/bytes.h"

extern Bytes canonical_uuid(Bytes text);

#endif
