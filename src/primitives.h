/*
 * primitives.h
 *	  Each primitive's start-up: it defines its settings and registers its store.
 */
#ifndef MORPHREG_PRIMITIVES_H
#define MORPHREG_PRIMITIVES_H

extern void chain_init(void);
extern void directory_init(void);
extern void idempotency_init(void);
extern void pool_init(void);
extern void rate_init(void);
extern void ring_init(void);
extern void scheduler_init(void);
extern void tracking_init(void);

#endif
