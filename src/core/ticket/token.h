/*
 * token.h
 *	  The text of a ticket: a tag that names the store, then bytes in hex.
 */
#ifndef MORPHREG_TOKEN_H
#define MORPHREG_TOKEN_H

#include "core/store/store.h"

#define NOT_A_TICKET "The text is not a ticket that this function takes."

extern void token_random(void *secret, size_t len);
extern char *token_encode(const Store *store, const void *bytes);
extern bool token_is_for(const Store *store, Bytes text);
extern Store *token_issuer(Bytes ticket);
extern bool token_decode(const Store *store, Bytes text, void *bytes);
extern bool secrets_equal(const uint8 *a, const uint8 *b, size_t len);
extern compat_noreturn void report_ticket_ended(const char *detail, const char *hint);

#endif
