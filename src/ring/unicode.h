/*
 * unicode.h
 *	  White space and letter case, the same under every locale.
 */
#ifndef MORPHREG_UNICODE_H
#define MORPHREG_UNICODE_H

#include "mb/pg_wchar.h"

#include "core/pg/bytes.h"

typedef struct FoldedText
{
	pg_wchar *chars;
	int len;
	int original_len; /* folding turns some characters into two or three */
} FoldedText;

extern Bytes trim_space(Bytes text);
extern FoldedText fold_case(Bytes text);

#endif
