-- Rate limits.  A unit takes a day to come back, so the test's own time decides nothing.
\ir ../lib/metric.sql
SELECT no_plan();

-- "allowed delay remaining reset_after", with times in days.
CREATE FUNCTION take(key text, cost bigint, burst bigint DEFAULT 10, max_delay interval DEFAULT NULL,
                     rate bigint DEFAULT 1, period interval DEFAULT '1 day') RETURNS text
LANGUAGE sql AS $$
    SELECT concat_ws(' ', allowed, coalesce(round(delay / 86400)::text, 'never'), remaining,
                     round(reset_after / 86400))
    FROM rate_take(key, rate, period, cost, burst, max_delay)
$$;
CREATE FUNCTION adjust(key text, cost bigint) RETURNS bigint
RETURN rate_adjust(key, 1, '1 day', cost, 10);
\set max 9007199254740992

SELECT metric('rate', 'memory_used') AS memory, metric('rate', 'entries') AS entries,
       metric('rate', 'allowed') AS allowed, metric('rate', 'refused') AS refused \gset

-- The four answers
SELECT results_eq($$SELECT * FROM rate_take('plain', 5, '5 days')$$,
                  'VALUES (true, 0::float8, 4::bigint, 86400::float8)',
                  'a bucket starts full, with the rate as its burst, and the cost is 1');
SELECT is(take('a', 0), 't 0 10 0', 'a cost of 0 reads');
SELECT is(take('a', 11), 'f never 10 0', 'more than the burst is never allowed');
SELECT is(take('a', 11, max_delay => '100 years'), 'f never 10 0', 'however long the caller would wait');
SELECT is(ARRAY(SELECT key FROM rates), '{plain}', 'none of these makes a record');
SELECT is(take('a', 7), 't 0 3 7', 'what the bucket has is taken');
SELECT is(take('a', 5), 'f 2 3 7', 'a refusal takes nothing, and says when to come back');
SELECT is(take('a', 8, max_delay => '2 days'), 'f 3 3 7', 'which is when the same call would be allowed');
SELECT is(take('a', 5, max_delay => '2 days'), 't 2 0 12', 'within max_delay it is taken now');
SELECT is(take('a', 1, max_delay => '3 days'), 't 3 0 13', 'ahead of later callers');
SELECT is(take('a', 0), 'f 3 0 13', 'a read of a debt says when it is paid');
SELECT is(take('b', 10), 't 0 0 10', 'another key has its own bucket, and may take all of it');
SELECT is((metric('rate', 'allowed') - :allowed, metric('rate', 'refused') - :refused,
           metric('rate', 'entries') - :entries)::text, '(5,4,3)', 'stats count takes, but not reads');
SELECT results_eq($$SELECT key, rate, period_seconds, burst, remaining, round(reset_after / 86400)
                    FROM rates WHERE key = 'a'$$,
                  $$VALUES ('a', 1::bigint, 86400::float8, 10::bigint, 0::bigint, 13::float8)$$,
                  'the view shows a bucket with its limit');

-- Settling
SELECT is(adjust('c', 4), 6::bigint, 'rate_adjust takes');
SELECT is(adjust('c', 21), 0::bigint, 'even into debt, and more than the burst');
SELECT is(take('c', 1), 'f 16 0 25', 'which later callers wait out');
SELECT is(adjust('c', -17), 2::bigint, 'it gives back');
SELECT is(adjust('c', -100), 10::bigint, 'up to a full bucket');
SELECT is_empty($$SELECT FROM rates WHERE key = 'c'$$, 'which has no record');
SELECT is(adjust('c', -1), 10::bigint, 'and keeps no credit');
SELECT is(take('c', 10), 't 0 0 10', 'for later');

-- Other limits
SELECT take('d', 8) \gset
SELECT is(take('d', 1, burst => 100), 't 0 91 9', 'what is spent stays spent under a larger burst');
SELECT is(take('d', 1, burst => 4), 'f 6 0 9', 'and is a debt under a smaller one');
SELECT is(take('d', 1, rate => 3, period => '6 days'), 't 0 0 20', 'and under another rate and period');
SELECT take('d', 0, rate => :max, period => '1 microsecond'), rate_adjust('d', :max, '1 microsecond', 0) \gset
SELECT is(take('d', 0), 't 0 0 10', 'a read does not leave its limit behind');
SELECT is(allowed, false, 'the time before a call refills at the old rate')
FROM rate_take('d', 1000, '1 millisecond', 10, 10);
SELECT pg_sleep(0.001) \gset
SELECT is(take('d', 0), 't 0 10 0', 'and the time after it at the new one, even after a refusal');

-- Transactions
BEGIN;
SELECT take('e', 3), adjust('e', 2) \gset
ROLLBACK;
SELECT is(take('e', 0), 't 0 5 5', 'a rollback undoes neither call');
BEGIN READ ONLY;
SELECT take('e', 1) AS taken, adjust('e', 1) AS adjusted, pg_current_xact_id_if_assigned() IS NULL AS no_xid \gset
COMMIT;
SELECT is((:'taken', :adjusted, :'no_xid')::text, '("t 0 4 6",3,t)', 'both work read-only, with no xid');
SELECT (rate_take('once', 10, '10 days')).* \gset
SELECT is(take('once', 0), 't 0 9 1', '(rate_take()).* takes once');

-- The ends of the ranges
SELECT is((allowed, remaining, reset_after)::text, '(t,0,31536000)', 'one a year')
FROM rate_take('slow', 1, '365 days');
SELECT is((remaining, reset_after)::text, '(1,1)', '10^9 a second')
FROM rate_take('fast', 1000000000, '1 second', 1000000000, 1000000001);
SELECT is((remaining, reset_after)::text, format('(%s,1e-06)', :max - 1), 'a time is rounded up')
FROM rate_take('fastest', :max, '1 microsecond');
SELECT is(min(remaining), :max - 10000, 'single units count exactly in the largest bucket')
FROM generate_series(1, 10000) AS n, rate_take('wide', 1, '1000 years', sign(n)::bigint, :max);
SELECT is(max(rate_adjust('deep', 1, '178000000 years', :max, :max)), 0::bigint, 'no debt wraps around')
FROM generate_series(1, 600000);
SELECT ok(NOT allowed AND abs(reset_after / 2 ^ 70 / 86400 - 1) < 1e-9, 'it stops at 2^70 units')
FROM rate_take('deep', 1, '1 day', :max, :max, '178000000 years');

SELECT throws_ok(format('SELECT rate_%s', call), code, format('argument "%s" %s', name, problem), call)
FROM (VALUES
    ($$take('k', 0, '1s')$$, '22023', 'rate', 'must be positive'),
    ($$take('k', 9007199254740993, '1s')$$, '22023', 'rate', 'is out of range'),
    ($$take('k', 1, '0')$$, '22023', 'period', 'must be positive and finite'),
    ($$take('k', 1, NULL)$$, '22004', 'period', 'must not be null'),
    ($$take('k', 1, '1s', -1)$$, '22023', 'cost', 'must not be negative'),
    ($$take('k', 1, '1s', 9007199254740993)$$, '22023', 'cost', 'is out of range'),
    ($$take('k', 1, '1s', burst => 0)$$, '22023', 'burst', 'must be positive'),
    ($$take('k', 1, '1s', burst => 9007199254740993)$$, '22023', 'burst', 'is out of range'),
    ($$take('k', 1, '1s', max_delay => '-1s')$$, '22023', 'max_delay', 'must not be negative'),
    ($$adjust('k', 1, '1s', NULL)$$, '22004', 'cost', 'must not be null'),
    ($$adjust('k', 1, '1s', -9007199254740993)$$, '22023', 'cost', 'is out of range'))
    AS cases (call, code, name, problem);

-- Memory
SELECT reset('rate') \gset
SELECT take(repeat('k', 40), 1) \gset
SELECT is(metric('rate', 'memory_used') - :memory, 168::bigint, 'a bucket with a 40-byte key takes 168 bytes');
SELECT take(repeat('k', 1024), 1) \gset
SELECT is(reset('rate'), 2::bigint, 'reset counts buckets');
SELECT is(take(repeat('k', 1024), 0), 't 0 10 0', 'and fills them');
SELECT count(*) FROM generate_series(1, 500) AS n, rate_take(n::text, 4, '1 millisecond', n % 5) \gset
SELECT pg_sleep(0.002) \gset
SELECT is(metric('rate', 'memory_used'), :memory::bigint, 'a bucket that has refilled takes no memory');
SELECT ok(ok, 'check_install reports the budget') FROM check_install() WHERE item = 'rate memory';

SELECT * FROM finish();
