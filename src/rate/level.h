/*
 * level.h
 *	  The arithmetic of one bucket.  It knows nothing of memory or of clocks.
 */
#ifndef MORPHREG_RATE_LEVEL_H
#define MORPHREG_RATE_LEVEL_H

#include "core/pg/args.h"

#ifndef HAVE_INT128
#error "rate limits need a compiler with 128-bit integers"
#endif

/* For rate, burst and cost. */
#define MAX_UNITS (INT64CONST(1) << 53)

typedef struct RateLimit
{
	int64 rate;
	Duration period;
	int64 burst;
} RateLimit;

/*
 * A unit is "period" drops, and a microsecond refills "rate" drops, so that no refill
 * is ever rounded.
 */
typedef struct Level
{
	int128 spent; /* in drops: 0 when full, and more than the burst when in debt */
	RateLimit limit;
} Level;

typedef struct Verdict
{
	bool allowed;
	bool possible; /* if not, there is no delay */
	double delay;  /* in seconds */
} Verdict;

extern void level_refill(Level *level, Duration elapsed);
extern bool level_set_limit(Level *level, const RateLimit *limit);
extern void level_spend(Level *level, int64 cost);
extern Verdict level_judge(const Level *level, int64 cost, Duration max_delay);

extern int64 level_remaining(const Level *level);
extern double level_reset_after(const Level *level);
extern double level_emptiness(const Level *level);
extern bool level_is_low(const Level *level);
extern Duration level_next_change(const Level *level);

#endif
