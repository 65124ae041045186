-- Chain locks on one connection, their limit, and every function's bad input.
CREATE VIEW held AS
SELECT classid::bigint << 32 | objid::bigint AS key, objsubid, mode
FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid();

CREATE FUNCTION lock_range(first int, last int) RETURNS bigint LANGUAGE sql AS $$
    SELECT count(chain_lock('event', n::text)) FROM generate_series(first, last) AS n
$$;

SELECT no_plan();

BEGIN;
SELECT is(chain_lock('event', 'agent-a'), -516657226202830256, 'chain_lock returns the key');
SELECT is(held::text, '(-516657226202830256,1,ExclusiveLock)',
          'and holds the advisory lock on it') FROM held;
SELECT ok(chain_try_lock('event', 'agent-a'), 'the holder can take it again');
SELECT pg_advisory_unlock_all() \gset
SELECT isnt_empty('TABLE held', 'it cannot be released early');
COMMIT;
SELECT is_empty('TABLE held', 'it ends with the transaction');

BEGIN;
SELECT seq FROM chain_append('memory', 'a', 'x', 't') \gset
SELECT is(array_agg(key), ARRAY[advisory_key('memory', 'a', 't')], 'an append takes the lock')
FROM held;
COMMIT;

-- pgTAP counts tests in a table, so none may run inside what is rolled back.
BEGIN;
SELECT lock_range(1, 1) \gset
SAVEPOINT outer_one;
SAVEPOINT inner_one;
SELECT lock_range(1, 1000) \gset
RELEASE inner_one;
ROLLBACK TO outer_one;
SELECT is(array_agg(key), ARRAY[advisory_key('event', '1')],
          'a savepoint''s rollback releases its locks and no others') FROM held;
SELECT lock_range(2, 2) \gset
SELECT is(count(*), 2::bigint, 'a released lock is really taken again') FROM held;
SELECT lives_ok('SELECT lock_range(2001, 2998)', 'released locks do not count');
SELECT throws_ok(call, '54000', NULL, call || ' is over the limit')
FROM unnest(ARRAY[$$SELECT chain_lock('event', 'more')$$,
                  $$SELECT chain_try_lock('memory', '1')$$,
                  $$SELECT chain_append('event', 'more', 'x')$$]) AS call;
SELECT lives_ok($$SELECT lock_range(2001, 2998), chain_append('event', '1', 'x', 't')$$,
                'a chain counts once, however often it is locked');
COMMIT;
SELECT lives_ok('SELECT lock_range(3001, 4000)', 'the next transaction starts from zero');

BEGIN;
DECLARE appends CURSOR FOR
    SELECT chain_append('event', agent, 'x') FROM unnest(ARRAY['cursor', NULL]) AS agent;
MOVE appends;
SELECT throws_ok('MOVE appends', '22004', NULL, 'a cursor fails after it has appended');
SELECT isnt_empty('TABLE held', 'and the append that stays is still locked');
COMMIT;

BEGIN ISOLATION LEVEL REPEATABLE READ;
SELECT throws_ok($$SELECT chain_try_lock('event', 'a')$$, '25000', NULL,
                 'no lock under REPEATABLE READ');
COMMIT;
BEGIN ISOLATION LEVEL SERIALIZABLE;
SELECT throws_ok($$SELECT chain_lock('event', 'a')$$, '25000', NULL, 'nor under SERIALIZABLE');
COMMIT;
BEGIN ISOLATION LEVEL READ UNCOMMITTED;
SELECT ok(chain_try_lock('event', 'a'), 'READ UNCOMMITTED is READ COMMITTED');
COMMIT;

SELECT throws_ok(format(call, chain, agent, thread), code, NULL, call || ' with ' || problem)
FROM unnest(ARRAY['SELECT advisory_key(%L, %L, %L)', 'SELECT chain_lock(%L, %L, %L)',
                  'SELECT chain_try_lock(%L, %L, %L)', 'SELECT chain_head(%L, %L, %L)',
                  'SELECT chain_verify(%L, %L, %L)',
                  $$SELECT chain_append(%L, %L, 'x', %L)$$]) AS call,
     (VALUES ('a NULL chain', NULL, 'a', NULL, '22004'),
             ('an unknown chain', 'event ', 'a', NULL, '22023'),
             ('a NULL agent', 'event', NULL, NULL, '22004'),
             ('an empty agent', 'event', '', NULL, '22023'),
             ('a long agent', 'event', repeat('é', 513), NULL, '54000'),
             ('a long thread', 'memory', 'a', repeat('t', 1025), '54000'))
     AS v(problem, chain, agent, thread, code);

SELECT throws_ok('SELECT ' || call, code, NULL, call)
FROM (VALUES ('chain_name(NULL)', '22004'),
             ('thread_key(NULL)', '22004'),
             ($$thread_key('')$$, '22023'),
             ($$thread_key('memory', repeat('t', 1025))$$, '54000'),
             ($$chain_verify('event', 'a', NULL, NULL, repeat('0', 64))$$, '22023'),
             ($$chain_verify('event', 'a', NULL, 0, repeat('0', 64))$$, '22023'),
             ($$chain_verify('event', 'a', NULL, 1, repeat('g', 64))$$, '22023'),
             ($$chain_verify('event', 'a', NULL, 1, repeat('0', 66))$$, '22023'))
     AS v(call, code);

SELECT * FROM finish();
