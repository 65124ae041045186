/*
 * sha256.h
 *	  SHA-256, from the library that the server itself uses.
 */
#ifndef MORPHREG_SHA256_H
#define MORPHREG_SHA256_H

#include "common/sha2.h"

#include "core/pg/bytes.h"

extern void sha256_digest(Bytes input, uint8 digest[PG_SHA256_DIGEST_LENGTH]);

#endif
