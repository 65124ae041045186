-- The queue of requests, as one connection sees it.
\ir ../lib/queue.sql
CREATE FUNCTION lease_left(holder text) RETURNS interval LANGUAGE sql AS $$
    SELECT expires_at - clock_timestamp() FROM pool_sessions WHERE node = holder
$$;
SELECT no_plan();

-- Answers, and what a ticket can do in each state
SELECT afresh(1) \gset
SELECT is(ask('p', 'a'), 'held', 'held if there is room');
SELECT is(ask('p', 'b'), 'queued', 'else queued');
SELECT ok(fence_of('a') > 0 AND fence_of('b') IS NULL AND ticket_of('b') <> ticket_of('a'),
          'both have a ticket, and only the holder a fence');
SELECT ok(renew(ticket_of('a'), '1 h') AND renew(ticket_of('b'), '1 h'), 'renew works in either state');
SELECT ok(guard(ticket_of('a')), 'guard accepts the holder');
SELECT throws_ok($$SELECT guard(ticket_of('b'))$$, 'MR001', NULL, 'but not a queued request');
SELECT is(statuses('a', 'b'), 'held queued', 'which keeps its place');
SELECT ask('p', 'c') \gset
SELECT ok(give_back('b'), 'pool_close leaves the queue');
SELECT ok(NOT give_back('b') AND NOT renew(ticket_of('b'), '1 h'), 'for good');
SELECT ok(give_back('a'), 'or gives the room back');
SELECT is(statuses('a', 'b', 'c'), 'ended ended held', 'to the next');
SELECT ok(guard(ticket_of('c')), 'which can then be guarded');
SELECT ok(fence > fence_of('a'), 'and has a higher fence') FROM watch(ARRAY[ticket_of('c')]);

SELECT ask('p', 'd') \gset
BEGIN;
SELECT guard(ticket_of('c')), give_back('c') \gset
SELECT statuses('c', 'd') AS guarded \gset
COMMIT;
SELECT is(:'guarded' || ', ' || statuses('d'), 'ended queued, held', 'a guard keeps the room until its commit');

SELECT ask('p', 'e') \gset
SELECT ok(pool_evict('p', fence), 'pool_evict takes a request''s fence') FROM watch(ARRAY[ticket_of('d')]);
SELECT is(statuses('d', 'e'), 'ended held', 'and the next is served');

-- Order
SELECT afresh(1), ask('p', 'holder') \gset
SELECT count(ask('p', name, priority))
FROM (VALUES ('first', 0), ('least', -9223372036854775808), ('high', 5), ('second', 0), ('low', -1),
             ('most', 9223372036854775807), ('also-high', 5)) AS v (name, priority) \gset
SELECT is(in_line('p'), 'most high also-high first second low least', 'by priority, then by arrival');
SELECT is(statuses('holder', 'most'), 'held queued', 'no priority takes room that is held');

-- Closes the one holder again and again, and lists the holders.
CREATE FUNCTION drain() RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    served text[];
    holder text;
BEGIN
    LOOP
        holder := (SELECT node FROM pool_sessions);
        EXIT WHEN holder IS NULL;
        served := served || holder;
        PERFORM give_back(holder);
    END LOOP;
    RETURN array_to_string(served[2:], ' ');
END $$;
SELECT is(drain(), 'most high also-high first second low least', 'and they are served so');

SELECT afresh(1), ask('p', 'holder'), setseed(0.5) \gset
CREATE TABLE mixed AS
SELECT n, floor(random() * 4)::int - 1 AS priority, random() < 0.3 AS leaves, floor(random() * 3)::int AS after
FROM generate_series(1, 600) AS n;
DO $$
DECLARE
    m mixed;
BEGIN
    FOR m IN SELECT * FROM mixed ORDER BY n LOOP
        PERFORM ask('p', m.n::text, m.priority);
        PERFORM give_back(n::text) FROM mixed WHERE leaves AND least(n + after, 600) = m.n;
    END LOOP;
END $$;
SELECT pool_define('p', 0) \gset
SELECT pool_define('p', 1) \gset
SELECT string_agg(n::text, ' ' ORDER BY priority DESC, n) AS expected FROM mixed WHERE NOT leaves \gset
SELECT is(drain(), :'expected', 'also in a long queue that some leave, and after a pause');

-- Weights
SELECT afresh(3, 2) \gset
SELECT is(ask('p', 'four', weight => 4), 'held', 'a weight counts against pool + overflow');
SELECT is(counts('p'), 'overflow_in_use 4, admits 1', 'and takes no slot');
SELECT is(ask('p', 'three', weight => 3), 'queued', 'it is taken all at once');
SELECT is(ask('p', 'one'), 'queued', 'and a lighter request does not pass');
SELECT is(take('p', 'opener'), 'exhausted', 'nor does pool_open');
SELECT is(admit('p', 'node', 'run'), 'held', 'nor pool_admit');
SELECT is(counts('p'), 'overflow_in_use 4, waiting 2', 'pool_capacity agrees, and counts requests');
SELECT is(ask('p', 'urgent', 1), 'held', 'a higher priority does');
SELECT give_back('four') \gset
SELECT is(statuses('three', 'one'), 'held held', 'one close serves all that fit');

SELECT afresh(2), ask('p', 'a'), ask('p', 'heavy', weight => 2), ask('p', 'light') \gset
SELECT give_back('heavy') \gset
SELECT is(statuses('light'), 'held', 'when a heavy request leaves, the one behind is served');

SELECT afresh(2), ask('p', 'a'), ask('p', 'batch', -1, 2) \gset
SELECT is(counts('p'), 'overflow_in_use 1, waiting 1, admits 1', 'a negative priority keeps no room from pool_open');
SELECT is(take('p', 'opener'), 'slot 1 cold', 'which goes first');

SELECT afresh(2) \gset
SELECT is(ask('p', 'big', 9, 3), 'queued', 'a weight above the pool''s size waits');
SELECT is(counts('p'), 'waiting 1, admits 2', 'without holding anyone up:');
SELECT is(concat_ws(' ', ask('p', 'a'), admit('p', 'node', 'run'), take('p', 'node', 'run')),
          'held admitted slot 1 cold', 'request, node or caller');
SELECT ask('p', 'later'), pool_define('p', 3) \gset
SELECT is(statuses('big', 'later'), 'queued queued', 'once it could fit, it has its place again');
SELECT give_back('a', 'node') \gset
SELECT is(statuses('big', 'later'), 'held queued', 'and is served first');

SELECT afresh(3), ask('p', 'a'), ask('p', 'big', weight => 3), ask('p', 'small') \gset
SELECT pool_define('p', 2) \gset
SELECT is(statuses('big', 'small'), 'queued held', 'a shrink makes it stand aside');

SELECT afresh(0) \gset
SELECT is(ask('p', 'a'), 'queued', 'a paused pool queues');
SELECT pool_define('p', 1) \gset
SELECT is(statuses('a'), 'held', 'until it has room');

SELECT afresh(1000000, 1000000) \gset
SELECT is(string_agg(ask('p', n::text, 0, 1000000), ' '), 'held held queued', 'the largest weights in the largest pool')
FROM generate_series(1, 3) AS n;
SELECT pool_define('p', 0, unlimited => true) \gset
SELECT count(*) FROM (SELECT pool_enqueue('p', '1 h', 0, 1000000) FROM generate_series(1, 2997)) AS e \gset
SELECT is(counts('p'), 'overflow_in_use 3000000000', 'their sum may pass 32 bits');
SELECT pool_define('p', 1) \gset
SELECT is((outcome, hold->>'overflow_in_use')::text, '(exhausted,3000000000)', 'and leaves no room by wrapping')
FROM pool_open('p');

-- Placements and maintenance
SELECT afresh(1), admit('p', 'node', 'run') \gset
SELECT is(ask('p', 'a', 9), 'queued', 'a placement keeps its room from any priority');
SELECT is(take('p', 'node', 'run'), 'slot 1 cold', 'and opens past the queue');
SELECT give_back('node') \gset
SELECT is(counts('p'), 'slots 1, idle 1, overflow_in_use 1', 'a request leaves the slot idle');
SELECT is_empty($$SELECT pool_maintain('p')$$, 'but takes the room to maintain it');

SELECT afresh(1), admit('p', 'node', 'run'), ask('p', 'a') \gset
SELECT pool_withdraw('run', 'node') \gset
SELECT is(statuses('a'), 'held', 'the room of a withdrawn placement goes to the queue');

SELECT afresh(1), take('p', 'first', branch => 'b', share => true), ask('p', 'a') \gset
SELECT is(take('p', 'second', branch => 'b', share => true), 'resumed 1 warm', 'a resume passes the queue');

-- Turns and leases
SELECT afresh(2), ask('p', 'holder', weight => 2), ask('p', 'slow'), ask('p', 'quick'), ask('p', 'last', 0, 1) \gset
SELECT give_back('holder') \gset
SELECT is(statuses('quick', 'last'), 'held queued', 'a request that has not looked delays nobody who has room');
SELECT is(ask('p', 'urgent', 9), 'queued', 'and its own is kept for it');
SELECT expires_at AS before FROM pool_sessions WHERE node = 'slow' \gset
SELECT clock_timestamp() AS asked \gset
SELECT ok(:'before' < :'asked'::timestamptz + '1 h', 'its lease runs on meanwhile');
SELECT statuses('slow') \gset
SELECT expires_at AS after FROM pool_sessions WHERE node = 'slow' \gset
SELECT ok(:'after' >= :'asked'::timestamptz + '1 h', 'starts over when it is reported held');
SELECT statuses('slow') \gset
SELECT is(expires_at, :'after', 'but only the first time') FROM pool_sessions WHERE node = 'slow';

SELECT renew(ticket_of('urgent'), '5 h'), give_back('slow'), statuses('urgent') \gset
SELECT ok(lease_left('urgent') > '4 h', 'it starts over at the length of the last renewal');

SELECT afresh(2), ask('p', 'a'), ask('p', 'heavy', weight => 2), ask('p', 'b'), ask('p', 'c'), ask('p', 'd') \gset
SELECT lapse('heavy') \gset
SELECT is(statuses('heavy', 'b', 'c'), 'ended held queued', 'a queued request that lapses makes way');
SELECT lapse('a') \gset
SELECT lapse('c') \gset
SELECT is(statuses('a', 'c', 'd'), 'ended ended held', 'so does a holder, told or not');

-- Rollbacks
SELECT afresh(1) \gset
BEGIN;
SELECT ticket AS held FROM pool_enqueue('p', '1 h') \gset
SELECT ticket AS queued FROM pool_enqueue('p', '1 h') \gset
ROLLBACK;
SELECT is(counts('p'), 'admits 1', 'a rollback gives the tickets back');
SELECT is(array_agg(status), '{ended,ended}', 'held or queued') FROM watch(ARRAY[:'held', :'queued']);
BEGIN;
SELECT ask('p', 'kept') \gset
SAVEPOINT s;
SELECT pool_enqueue('p', '1 h') \gset
ROLLBACK TO s;
SELECT ask('p', 'next') \gset
COMMIT;
SELECT is(statuses('kept', 'next') || ', ' || in_line('p'), 'held queued, next', 'a savepoint, only its own');
BEGIN;
SELECT give_back('kept'), statuses('next') \gset
ROLLBACK;
SELECT is(statuses('kept', 'next'), 'ended held', 'a hand-over is not undone');

BEGIN;
SELECT pool_define('new', 1), ask('new', 'a'), ask('new', 'b') \gset
ROLLBACK;
SELECT is_empty($$SELECT FROM pool_holds WHERE identity = 'new'$$, 'a pool that never was leaves no queue');

-- Views
SELECT afresh(2) \gset
SET application_name = 'worker';
SELECT ask('p', 'a', 3, 2), ask('p', 'b', -4, 2), admit('p', 'node', 'run') \gset
SELECT status FROM pool_enqueue('p', '1 h') \gset
SELECT is((kind, slot, fence = fence_of('a'), node, run, branch, pid = pg_backend_pid(), lifetime, weight,
           application_name)::text,
          '(request,,t,a,,,t,lease,2,worker)', 'pool_sessions has the holder, and only it')
FROM pool_sessions;
SELECT is(string_agg((state, position, node, priority, weight, hold IS NULL)::text, ' ' ORDER BY position),
          '(queued,1,,0,1,t) (queued,2,b,-4,2,t) (held,,node,,,f)', 'pool_holds has the queue')
FROM pool_holds;
SELECT afresh(1), ask('p', repeat('n', 1024)), ask('p', repeat('m', 1024)) \gset
SELECT is((SELECT node FROM pool_sessions) || in_line('p'), repeat('n', 1024) || repeat('m', 1024),
          'the longest labels are kept');

-- Dropping and resetting
SELECT afresh(0), ask('p', 'a') \gset
SELECT throws_ok($$SELECT pool_drop('p')$$, '55006', NULL, 'pool_drop refuses while a request is queued');
SELECT pool_define('p', 1) \gset
SELECT throws_ok($$SELECT pool_drop('p')$$, '55006', NULL, 'or held');
SELECT ask('p', 'b') \gset
SELECT is(reset('pool'), 2::bigint, 'reset counts both');
SELECT is(statuses('a', 'b') || ', ' || counts('p'), 'ended ended, admits 1', 'and ends them');
SELECT ok(pool_drop('p'), 'then the pool can go');

-- Bad input
SELECT throws_ok($$SELECT pool_enqueue('p', '1 h')$$, '42704', NULL, 'an undefined pool');
SELECT afresh(1) \gset
SELECT is(state_of(format('SELECT pool_enqueue(%s)', arguments)), code, arguments)
FROM (VALUES ($$NULL, '1 h'$$, '22004'), ($$'p', NULL$$, '22004'), ($$'', '1 h'$$, '22023'),
             ($$'p', '0'$$, '22023'), ($$'p', '-1 s'$$, '22023'),
             ($$'p', '1 h', 0, 0$$, '22023'), ($$'p', '1 h', 0, -1$$, '22023'),
             ($$'p', '1 h', 0, 1000001$$, '22023'), ($$'p', '1 h', 0, 4294967297$$, '22023'),
             ($$'p', '1 h', node => repeat('n', 1025)$$, '54000')) AS v (arguments, code);
SELECT is(counts('p'), 'admits 1', 'none of them took anything');
SELECT ask('p', 'a'), ask('p', 'b', NULL, NULL) \gset
SELECT is((priority, weight)::text, '(0,1)', 'NULL means the default') FROM pool_holds;

SELECT reset('pool') \gset
SELECT * FROM finish();
