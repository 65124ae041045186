/*
 * level.c
 *	  The arithmetic of one bucket.
 *
 * A period is below 2^55 microseconds and at most 2^70 units are spent, so every
 * number of drops is below 2^126.  Answers are rounded against the caller, and are
 * never stored.
 */
#include "postgres.h"

#include "rate/level.h"

#define MAX_SPENT_UNITS ((int128) 1 << 70)

/* Keeps a timer far from the end of time.  It is set again when it fires. */
#define MAX_TIMER (365 * USECS_PER_DAY)

static inline int128
divide_up(int128 dividend, int64 divisor)
{
	return (dividend + divisor - 1) / divisor;
}

static inline int128
drops(const Level *level, int128 units)
{
	return units * level->limit.period;
}

static inline int128
capacity(const Level *level)
{
	return drops(level, level->limit.burst);
}

static inline int128
time_to_refill(const Level *level, int128 ndrops)
{
	return divide_up(ndrops, level->limit.rate);
}

static inline double
in_seconds(int128 microseconds)
{
	return (double) microseconds / USECS_PER_SEC;
}

void
level_refill(Level *level, Duration elapsed)
{
	int128 refill = (int128) Max(elapsed, 0) * level->limit.rate;

	level->spent -= Min(refill, level->spent);
}

/* What is spent stays spent, to the next whole drop.  False if nothing changed. */
bool
level_set_limit(Level *level, const RateLimit *limit)
{
	RateLimit old = level->limit;

	level->limit = *limit;
	if (old.period == limit->period)
		return old.rate != limit->rate || old.burst != limit->burst;
	level->spent = drops(level, level->spent / old.period) +
				   divide_up(drops(level, level->spent % old.period), old.period);
	return true;
}

/* A negative cost gives back. */
void
level_spend(Level *level, int64 cost)
{
	int128 spent = level->spent + drops(level, cost);

	level->spent = Min(Max(spent, 0), drops(level, MAX_SPENT_UNITS));
}

Verdict
level_judge(const Level *level, int64 cost, Duration max_delay)
{
	int128 missing = level->spent + drops(level, cost) - capacity(level);
	int128 wait;

	if (missing <= 0)
		return (Verdict){.allowed = true, .possible = true};
	if (cost > level->limit.burst)
		return (Verdict){.allowed = false, .possible = false};

	/* The same call is allowed as soon as its wait is down to max_delay. */
	wait = time_to_refill(level, missing);
	return (Verdict){.allowed = wait <= max_delay,
					 .possible = true,
					 .delay = in_seconds(wait <= max_delay ? wait : wait - max_delay)};
}

int64
level_remaining(const Level *level)
{
	int128 left = capacity(level) - level->spent;

	return left > 0 ? (int64) (left / level->limit.period) : 0;
}

double
level_reset_after(const Level *level)
{
	return in_seconds(time_to_refill(level, level->spent));
}

/* 0 when full, 1 when empty, and more when in debt. */
double
level_emptiness(const Level *level)
{
	return (double) level->spent / (double) capacity(level);
}

/* Less than half full. */
bool
level_is_low(const Level *level)
{
	return level->spent > capacity(level) / 2;
}

/* How long until a low bucket is half full, or another is full. */
Duration
level_next_change(const Level *level)
{
	int128 mark = level_is_low(level) ? capacity(level) / 2 : 0;
	int128 wait = time_to_refill(level, level->spent - mark);

	return (Duration) Min(wait, MAX_TIMER);
}
