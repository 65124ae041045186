-- Held nodes: requeueing, resume values, how long to sleep, and what to tell people.
\ir ../lib/pool.sql
CREATE FUNCTION resume_of(node text, identity text DEFAULT 'p') RETURNS text LANGUAGE sql AS $$
    SELECT concat_ws(' ', admission, resume) FROM pool_admit(identity, node, 'r')
$$;
CREATE FUNCTION surfaced() RETURNS text LANGUAGE sql AS $$
    SELECT coalesce(string_agg(node, ' ' ORDER BY node), '') FROM pool_surface_waits('r')
$$;
\set numbers 'pool 1 (1 slot(s): 0 idle, 0 maintaining), overflow 0 with 0 in use'
SELECT no_plan();

-- pool_requeue
SELECT pool_define('p', 1), take('p', 'holder') \gset
SELECT is(pool_requeue('p', 'n', 'r'),
          jsonb_build_object('reason', 'workspace-exhausted', 'detail', :'numbers'),
          'the detail defaults to the numbers');
SELECT is(pool_requeue('p', 'n', 'r', 'main', 2, detail => 'busy'),
          '{"reason": "workspace-exhausted", "detail": "busy", "branch": "main", "attempt": 2}',
          'a pinned requeue has its branch and attempt');
SELECT is(pool_requeue('p', 'n', 'r', detail => repeat('x', 2000))->>'detail', repeat('x', 1024),
          'the detail is cut to 1,024 bytes');
SELECT is(pool_requeue('p', 'n', 'r', detail => repeat('☃', 400))->>'detail', repeat('☃', 341),
          'between characters');
SELECT throws_ok(format($$SELECT pool_requeue('p', 'n', 'r', %s)$$, pin), '22023', NULL,
                 'the pin ' || pin || ' is refused')
FROM unnest(ARRAY[$$'main', NULL$$, 'NULL, 1', $$'main', 0$$]) AS pin;

-- resume
SELECT take('p', 'n', 'r'), pool_requeue('p', 'n', 'r', resume => '{"step": 3}') \gset
SELECT is(held_nodes('r'), 'n', 'a requeue leaves the hold of the refusal standing');
SELECT is(resume_of('n'), 'held', 'a held node is not given its resume value');
SELECT give_back('holder'), pool_begin_pass('r', '{}') \gset
SELECT is(resume_of('n'), 'admitted {"step": 3}', 'an admitted one is, also after a pass');
SELECT is(resume_of('n', 'unknown'), 'unread {"step": 3}', 'and an unread one');
SELECT is(bool_and(pool_define('i' || n, 1) AND resume_of('n', 'i' || n) = 'admitted {"step": 3}'),
          true, 'it follows the node to other identities') FROM generate_series(1, 20) AS n;
SELECT take('p', 'n', 'r'), lapse('n'), give_back('n') \gset
SELECT is(resume_of('n'), 'admitted {"step": 3}', 'it outlives a lapsed session and its late close');
SELECT take('p', 'n', 'r'), pool_evict('p', fence_of('n')) \gset
SELECT is(resume_of('n'), 'admitted {"step": 3}', 'an evicted one');
SELECT take('p', 'n', 'r', xact => true) \gset
SELECT is(resume_of('n'), 'admitted {"step": 3}', 'and one that ends with its transaction');
SELECT pool_begin_pass('r', '{}'), take('p', 'n'), give_back('n') \gset
SELECT is(resume_of('n'), 'admitted {"step": 3}', 'a label is not the node');
SELECT take('p', 'n', 'r'), give_back('n') \gset
SELECT is(resume_of('n'), 'admitted', 'pool_close clears it');
BEGIN;
SELECT pool_requeue('p', 'n', 'r', resume => '1'), pool_requeue('p', 'n', 'r', resume => 'null') \gset
ROLLBACK;
SELECT is(resume_of('n'), 'admitted null', 'any JSON replaces it, whatever rolls back');
SELECT pool_requeue('p', 'n', 'r') \gset
SELECT is(resume_of('n'), 'admitted', 'NULL clears it');
SELECT pool_requeue('p', 'n', 'r', resume => '1'), pool_withdraw('r', 'n') \gset
SELECT is(resume_of('n'), 'admitted', 'so does pool_withdraw');
SELECT pool_requeue('i1', 'n', 'r', resume => '2'), pool_drop('i1') \gset
SELECT is(resume_of('n'), 'admitted 2', 'but not a drop');
SELECT take('i2', 'n', 'r'), resume_of('n', 'i3'), give_back('n') \gset
SELECT is(resume_of('n', 'i3'), 'admitted', 'pool_close clears it under another identity too');
SELECT resume_of('n') \gset

-- pool_next_read and pool_wait
SELECT is(pool_next_read('r'), NULL, 'nothing is held, so there is no next read');
SELECT ok(NOT pool_wait('r', '1 h'), 'and pool_wait is false at once');
SELECT take('p', 'n', 'r'), admit('p', 'a', 'r'), clock_timestamp() AS a_read, pg_sleep(0.02),
       clock_timestamp() AS b_unread, take('p', 'b', 'r') \gset
SELECT ok(:'a_read'::timestamptz + '60 s' - clock_timestamp() >= pool_next_read('r'),
          'the next read is due a minute after the oldest reading');
SELECT admit('p', 'a', 'r') \gset
SELECT ok(pool_next_read('r') >= :'b_unread'::timestamptz + '60 s' - clock_timestamp(),
          'which a new reading replaces');
SELECT ok(NOT pool_wait('r', '0') AND NOT pool_wait('r', '10 ms'), 'pool_wait is false at its deadline');
SELECT is(held_nodes('r'), 'a b', 'which ends no hold');
SELECT give_back('n') \gset
SELECT is(pool_next_read('r'), '0', 'the next read is due as soon as there is room');
SELECT ok(pool_wait('r', '0') AND pool_wait('r', '1 h'), 'and pool_wait is true at once');
SELECT is(counts('p'), 'slots 1, idle 1, admits 1', 'a hold keeps no room');
SELECT admission FROM pool_admit('p', 'rival', 'other', 'main', true) \gset
SELECT cmp_ok(pool_next_read('r'), '>', '0', 'so another run may take it');
SELECT take('p', 'rival', 'other', 'main', true) \gset
SELECT pool_begin_pass('r', '{}') \gset
SELECT is(pool_next_read('r'), NULL, 'a pass starts with nothing held');

-- pool_surface_waits
SELECT reset('pool'), take('p', 'holder'), admit('p', 'build-7', 'r'), admit('p', 'x', 'other') \gset
CREATE TABLE first_report AS SELECT * FROM pool_surface_waits('r');
SELECT is(array_agg((node, identity, kind, blocking, pool_describe(hold))::text),
          ARRAY[('build-7', 'p', 'workspace-wait', false, :'numbers')::text],
          'a held node of the run is surfaced at once') FROM first_report;
SELECT ok(strpos(message, part) > 0, 'the message says: ' || part)
FROM first_report, unnest(ARRAY['"build-7"', '"p"', :'numbers', 'Nothing times', 'pool_sessions',
                                'pool_define']) AS part;
SELECT is(surfaced(), '', 'and not again soon');
SELECT pool_begin_pass('r', '{}'), admit('p', 'build-7', 'r'), take('p', 'refused', 'r') \gset
SELECT is(surfaced(), 'refused', 'not even in the next pass, unlike a newly held node');
SELECT give_back('holder'), admit('p', 'build-7', 'r'), take('p', 'build-7', 'r'),
       admit('p', 'build-7', 'r') \gset
SELECT is(surfaced(), 'build-7', 'a new wait of the same node is surfaced at once');
SELECT pool_withdraw('r', 'refused'), admit('p', 'refused', 'r'), admit('p', 'gone', 'r'),
       pool_withdraw('r', 'gone') \gset
SELECT is(surfaced(), 'refused', 'a withdrawn node is forgotten');
-- So many, that some neighbours share a partition.
SELECT is(count(*) FILTER (WHERE pool_define('paused' || n, 0)
                           AND admit('paused' || n, 'moving', 'r') = 'held' AND surfaced() = 'moving'),
          500::bigint, 'a hold in another identity is a new wait')
FROM generate_series(1, 500) AS n;

-- pool_describe
\set hold '{"kind": "workspace", "identity": "i", "pool": 6, "slots": 5, "idle": 4, "maintaining": 1, "overflow": 3, "overflow_in_use": 2}'
SELECT is(pool_describe(:'hold'), 'pool 6 (5 slot(s): 4 idle, 1 maintaining), overflow 3 with 2 in use',
          'each number has its place');
SELECT alike(pool_describe(:'hold'::jsonb || '{"overflow": "unlimited"}'),
             '%, overflow unlimited with 2 in use', 'overflow may be unlimited');
SELECT is(pool_describe(:'hold'::jsonb - key), NULL, 'a hold needs ' || key)
FROM jsonb_object_keys(:'hold') AS key;
SELECT is(count(pool_describe(jsonb_set(:'hold', ARRAY[key], wrong))), 0::bigint,
          'no key may have another type')
FROM jsonb_object_keys(:'hold') AS key, unnest('{null,true,[1],"{}"}'::jsonb[]) AS wrong;
SELECT is(pool_describe(:'hold'::jsonb || change), NULL, 'it is no hold with ' || change::text)
FROM unnest(ARRAY['{"kind": "quota"}', '{"identity": 1}', '{"pool": "6"}',
                  '{"overflow": "many"}']::jsonb[]) AS change;
SELECT is(count(pool_describe(other)), 0::bigint, 'nor is anything but an object')
FROM unnest(ARRAY[NULL, 'null', '1', '"workspace"', '[' || :'hold' || ']']::jsonb[]) AS other;

SELECT * FROM finish();
