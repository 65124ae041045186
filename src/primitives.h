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

/* Their parts in moving a tenant. */
extern void chain_shard_init(void);
extern void directory_shard_init(void);
extern void idempotency_shard_init(void);
extern void pool_shard_init(void);
extern void rate_shard_init(void);
extern void ring_shard_init(void);

#endif
