/*
 * ids.h
 *	  Ids and fences that only ever rise.
 */
#ifndef MORPHREG_IDS_H
#define MORPHREG_IDS_H

extern void ids_init(void);
extern void ids_prepare(void);
extern int64 ids_next(void);
extern void ids_promise(int change);
extern void ids_raise(int64 floor);
extern int64 ids_peek(void);
extern int64 ids_limit(void);
extern void ids_reseed(void);
extern int64 ids_lead(void);

#endif
