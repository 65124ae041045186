/*
 * content.h
 *	  The content of a tracked table's record.
 */
#ifndef MORPHREG_TRACK_CONTENT_H
#define MORPHREG_TRACK_CONTENT_H

#include "chain/chain.h"
#include "chain/track/layout.h"

typedef enum Op
{
	OP_BASELINE,
	OP_INSERT,
	OP_UPDATE,
	OP_DELETE,
	OP_TRUNCATE,
	OP_UNKNOWN /* redacted, or not of our making */
} Op;

extern void content_record(const Tracking *tracking, Op op, const Image *image,
						   CommandId command);
extern Op content_parse(Bytes content, Image *image);
extern void content_row_digest(Bytes row, uint8 digest[CHAIN_HASH_BYTES]);

#endif
