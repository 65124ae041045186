-- Admissions, placements and passes.
\ir ../lib/pool.sql
SELECT no_plan();

SELECT is(a::text, '(unread,,)', 'an undefined identity is unread') FROM pool_admit('p', 'a', 'r') AS a;
SELECT is(pool_next_read('r'), NULL, 'and holds nothing');

SELECT pool_define('p', 1, 1), clock_timestamp() AS started \gset
SELECT is(a::text, '(admitted,,)', 'a node is admitted while there is room')
FROM pool_admit('p', 'a', 'r', 'main') AS a;
SELECT is((identity, node, run, branch, since BETWEEN :'started' AND clock_timestamp(),
           expires_at BETWEEN :'started'::timestamptz + '60 s' AND clock_timestamp() + '60 s')::text,
          '(p,a,r,main,t,t)', 'and placed for 60 seconds') FROM pool_placements;
SELECT is(admission, 'admitted', 'asking again') FROM pool_admit('p', 'a', 'r', lease => '1 h');
SELECT is(counts('p'), 'placements 1, admits 1', 'keeps one place');
SELECT ok(expires_at > clock_timestamp() + '50 min', 'and renews it') FROM pool_placements;
SELECT is(admit('p', 'a', 'other'), 'admitted', 'the same name in another run is another node');
SELECT is(counts('p'), 'placements 2', 'overflow can be promised too');
SELECT is(admit('p', 'a', 'r'), 'admitted', 'a placed node stays admitted in a full pool');
SELECT is(to_jsonb(a), '{"admission": "held", "resume": null, "hold": {"kind": "workspace",
    "identity": "p", "pool": 1, "slots": 0, "idle": 0, "maintaining": 0, "overflow": 1,
    "overflow_in_use": 0}}', 'the next node is held, with the reading')
FROM pool_admit('p', 'b', 'r', 'dev') AS a;
SELECT is((identity, state, position, node, run, branch, pid, hold->'pool',
           since BETWEEN :'started' AND clock_timestamp())::text,
          '(p,held,,b,r,dev,,1,t)', 'as pool_holds shows') FROM pool_holds;

-- Whom a placement keeps out
SELECT is(take('p', 'stranger'), 'exhausted', 'a place is kept against other callers');
SELECT is(take('p', 'a'), 'exhausted', 'against its node named without the run');
SELECT is(take('p', 'a', 'third'), 'exhausted', 'and against other runs');
SELECT is(held_nodes('third'), 'a', 'a refused open holds the node of a run');
SELECT is(count(*), 2::bigint, 'but not a node that is only a label') FROM pool_holds;
SELECT is(take('p', 'a', 'other'), 'slot 1 cold', 'a placed node opens');
SELECT is(counts('p'), 'slots 1, in_use 1, placements 1', 'which ends its placement');
SELECT is(take('p', 'a2', 'other'), 'exhausted', 'and nobody else''s');
SELECT give_back('a') \gset
SELECT is(take('p', 'b', 'r'), 'slot 1 warm', 'a held node can open when there is room');
SELECT is(held_nodes('r'), '', 'which ends its hold');

-- The other ends of a placement
SELECT pool_requeue('p', 'a', 'r') \gset
SELECT is(placed_nodes('r'), '', 'pool_requeue ends a placement');
SELECT admit('p', 'a', 'r'), admit('p', 'c', 'r') \gset
SELECT ok(pool_withdraw('r', 'a') AND pool_withdraw('r', 'c'), 'pool_withdraw finds a node');
SELECT is(placed_nodes('r') || held_nodes('r'), '', 'and ends its placement or hold');
SELECT ok(NOT pool_withdraw('r', 'a'), 'once');
SELECT admission, pg_sleep(0.002) FROM pool_admit('p', 'a', 'r', lease => '1 ms') \gset
SELECT is(ARRAY[:'admission', placed_nodes('r'), take('p', 'stranger')],
          ARRAY['admitted', '', 'overflow'], 'a placement lapses');
SELECT is(take('p', 'a', 'r'), 'exhausted', 'and then promises nothing');
SELECT give_back('stranger') \gset

BEGIN;
SELECT admit('p', 'a', 'r'), admit('p', 'c', 'r') \gset
ROLLBACK;
SELECT is(ARRAY[placed_nodes('r'), held_nodes('r')], '{a,c}', 'a rollback keeps placements and holds');
SELECT pool_define('p', 1, 0) \gset
SELECT is(take('p', 'a', 'r'), 'exhausted', 'a placed node is refused if the pool shrank');
SELECT is(ARRAY[placed_nodes('r'), held_nodes('r')], '{"",a c}', 'and is then held, not placed');

SELECT reset('pool'), pool_define('p', 2), admit('p', 'a', 'r'), admit('p', 'b', 'r') \gset
SELECT pool_define('p', 1) \gset
SELECT is(take('p', 'a', 'r') || ', ' || take('p', 'b', 'r'), 'slot 1 cold, exhausted',
          'placements that exceed a shrunk pool neither block each other nor overfill it');

-- Shared sessions
SELECT reset('pool'), take('p', 'first', branch => 'main', share => true) \gset
SELECT is(admission, 'admitted', 'a branch that would resume is admitted to a full pool')
FROM pool_admit('p', 'a', 'r', 'main', true);
SELECT is(placed_nodes('r'), '', 'with no placement');
SELECT is(admission, 'held', 'but only with share') FROM pool_admit('p', 'a', 'r', 'main');
SELECT pool_define('p', 2) \gset
SELECT admission FROM pool_admit('p', 'a', 'r', 'main', true) \gset
SELECT is(placed_nodes('r') || held_nodes('r'), '', 'it is not placed in a pool with room either');
SELECT admit('p', 'b', 'r') \gset
SELECT is(take('p', 'b', 'r', 'main', true), 'resumed 1 warm', 'a placed node that resumes');
SELECT is(counts('p'), 'slots 1, in_use 1, admits 1', 'gives up its place');

-- Passes, over enough identities that they cannot all be stored together
SELECT reset('pool'), count(pool_define('i' || n, 1)) FROM generate_series(1, 40) AS n \gset
SELECT count(admit('i' || n, 'placed' || n, 'r') || admit('i' || n, 'held' || n, 'r'))
FROM generate_series(1, 40) AS n \gset
SELECT admit('p', 'placed9', 'other'), admit('i1', 'held1', 'other') \gset
SELECT is(pool_begin_pass('r', ARRAY['placed1', NULL, '', 'placed2', 'placed2', 'held3', 'x']),
          38::bigint, 'a pass counts the placements it drops');
SELECT is(placed_nodes('r'), 'placed1 placed2', 'keeps those in flight');
SELECT is(held_nodes('r'), '', 'clears every hold');
SELECT is(ARRAY[placed_nodes('other'), held_nodes('other')], '{placed9,held1}',
          'and leaves other runs alone');
SELECT is(take('i3', 'a'), 'slot 1 cold', 'a dropped place is free');
SELECT is(pool_begin_pass('r', '{}'), 2::bigint, 'an empty list drops all');
SELECT is(pool_begin_pass('unknown', '{}'), 0::bigint, 'an unknown run has none');

SELECT count(admit('i' || n, 'rover', 'r')) FROM generate_series(4, 40) AS n \gset
SELECT is(array_agg(identity), '{i40}', 'a node is placed only where it last asked')
FROM pool_placements WHERE run = 'r';
SELECT admit('i3', 'rover', 'r') \gset
SELECT is(ARRAY[placed_nodes('r'), held_nodes('r')], '{"",rover}', 'or held there');
SELECT is(ARRAY[admit('unknown', 'rover', 'r'), held_nodes('r')], '{unread,""}',
          'an unread node is no longer held');

SELECT is(admit('i5', 'c', 'ab') || ' ' || admit('i5', 'bc', 'a'), 'admitted held',
          'run and node do not run together');
SELECT pool_define('open', 0, unlimited => true) \gset
SELECT ok(bool_and(admit('open', n::text, 'r') = 'admitted'), 'an unlimited pool holds nobody')
FROM generate_series(1, 50) AS n;

SELECT * FROM finish();
