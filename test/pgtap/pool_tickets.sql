-- How a pool's tickets end, and what the views show of them.
\ir ../lib/pool.sql
CREATE FUNCTION has_ended(ticket text) RETURNS boolean LANGUAGE sql AS $$
    SELECT state_of(format('SELECT guard(%L)', ticket)) = 'MR001'
       AND NOT renew(ticket, '1 h') AND NOT pool_close(ticket)
$$;
CREATE VIEW metrics AS
SELECT jsonb_object_agg(metric, value) AS now FROM stats WHERE primitive = 'pool';
SELECT no_plan();

SELECT pool_define('p', 1), take('p', 'a') \gset
SELECT ok(guard(ticket_of('a')), 'a plain ticket outlives its transaction');
SELECT ok(give_back('a'), 'until it is closed');
SELECT take('p', 'b') \gset
SELECT ok(has_ended(ticket_of('a')), 'a closed ticket has ended');
SELECT ok(has_ended(made_up), 'a made-up ticket reads as ended')
FROM unnest(ARRAY['x', left(ticket_of('b'), -1), ticket_of('b') || '0']) AS made_up;
SELECT is(counts('p'), 'slots 1, in_use 1', 'and neither touches the next holder');
SELECT throws_ok($$SELECT pool_open('p', lease => '1 s', xact => true)$$, '22023', NULL,
                 'lease and xact exclude each other');

-- Leases
BEGIN;
SELECT lapse('b') \gset
SELECT is(counts('p'), 'slots 1, idle 1, admits 1', 'a lease runs on the real clock');
COMMIT;
SELECT ok(has_ended(ticket_of('b')), 'a lapsed ticket cannot be revived');
SELECT is(take('p', 'a', lease => '1 ms'), 'slot 1 cold', 'and leaves its slot cold');
SELECT pg_sleep(0.002) \gset
SELECT is_empty('TABLE pool_sessions', 'the view never shows a lapsed lease');
SELECT take('p', 'a', lease => '1 h'), renew(ticket_of('a'), '10 min') \gset
SELECT ok(expires_at - clock_timestamp() BETWEEN '9 min' AND '10 min',
          'renew sets the deadline from now') FROM pool_sessions;
CREATE FUNCTION lease_in_days(lease interval) RETURNS numeric LANGUAGE sql AS $$
    SELECT renew(ticket_of('a'), lease);
    SELECT round(extract(epoch FROM expires_at - clock_timestamp()) / 86400) FROM pool_sessions;
$$;
SELECT is(lease_in_days('1 year 1 month'), 390.0, 'a month is 30 days');
SELECT is(lease_in_days('364999 days'), 364999.0, 'a lease may last almost 1,000 years');
SELECT is(lease_in_days('1000000 years'), 365000.0, 'and a longer one is cut to that');
SELECT give_back('a') \gset
SELECT is(take('p', 'a'), 'slot 1 warm', 'a clean close makes a cold slot warm');
SELECT give_back('a') \gset

-- Transactions
BEGIN;
SELECT take('p', 'a', xact => true) \gset
SAVEPOINT later;
ROLLBACK TO later;
SELECT is(counts('p'), 'slots 1, in_use 1', 'an xact ticket survives a later savepoint');
COMMIT;
SELECT ok(has_ended(ticket_of('a')), 'and ends at commit');
BEGIN;
SAVEPOINT s;
SELECT take('p', 'a', xact => true) AS opened \gset
RELEASE s;
SELECT is(:'opened'::text, 'slot 1 warm', 'cleanly');
SELECT ok(renew(ticket_of('a'), '1 h'), 'renew makes it a leased ticket');
COMMIT;
SELECT ok(guard(ticket_of('a')), 'that outlives the commit');

BEGIN;
SELECT renew(ticket_of('a'), '2 h') \gset
ROLLBACK;
SELECT ok(expires_at > clock_timestamp() + '90 min', 'a rollback keeps a renewal') FROM pool_sessions;
BEGIN;
SELECT give_back('a') \gset
ROLLBACK;
SELECT ok(has_ended(ticket_of('a')), 'and a close');

BEGIN;
SELECT ticket FROM pool_open('p', lease => '1 h') \gset
ROLLBACK;
SELECT ok(has_ended(:'ticket'), 'a rollback gives back even a leased ticket');
SELECT is(take('p', 'a'), 'slot 1 cold', 'and leaves its slot cold');
SELECT give_back('a') \gset
BEGIN;
SAVEPOINT outer_one;
SAVEPOINT inner_one;
SELECT ticket FROM pool_open('p') \gset
RELEASE inner_one;
ROLLBACK TO outer_one;
SELECT ok(has_ended(:'ticket'), 'so does a rollback to a savepoint');
SELECT state_of($$SELECT pool_open('p'), pool_open('unknown')$$) \gset
SELECT is(counts('p'), 'slots 1, idle 1, admits 1', 'and an exception block');
COMMIT;

SELECT take('p', 'a', branch => 'main', share => true) \gset
BEGIN;
SELECT take('p', 'b', branch => 'main', share => true) \gset
ROLLBACK;
SELECT take('p', 'c', branch => 'main', share => true), lapse('c') \gset
SELECT is(array_agg(node), '{a}', 'the other tickets of a session end on their own')
FROM pool_sessions;
SELECT give_back('a') \gset
SELECT is(take('p', 'a'), 'slot 1 warm', 'and the last one decides whether the slot is warm');

-- Guards
BEGIN;
SAVEPOINT s;
SELECT guard(ticket_of('a')) \gset
ROLLBACK TO s;
SELECT lapse('a') \gset
SELECT ok(has_ended(ticket_of('a')), 'a guarded ticket ends on time');
SELECT is(take('p', 'b'), 'exhausted', 'but keeps its slot, even if the savepoint rolled back');
SELECT is(lifetime, 'guard', 'as the view shows') FROM pool_sessions;
COMMIT;
SELECT is(take('p', 'b'), 'slot 1 cold', 'until the transaction ends');
BEGIN;
SELECT ok(guard(ticket_of('b')) AND give_back('b'), 'a guarded ticket can be closed');
SELECT is(take('p', 'c'), 'exhausted', 'which frees nothing yet');
COMMIT;
SELECT is(take('p', 'c', branch => 'main', share => true), 'slot 1 warm', 'but is a clean end');

-- Eviction
SELECT pool_define('other', 1), take('p', 'd', branch => 'main', share => true) \gset
SELECT ok(NOT pool_evict('other', fence_of('c')), 'a fence evicts only in its own pool');
SELECT ok(NOT pool_evict('p', fence_of('b')), 'an old fence evicts nobody');
SELECT ok(pool_evict('p', fence_of('c')), 'the current one does');
SELECT ok(has_ended(ticket_of('c')) AND has_ended(ticket_of('d')), 'ending every ticket');
SELECT is(take('p', 'a', branch => 'main', share => true), 'slot 1 cold', 'and leaving the slot cold');
BEGIN;
SELECT guard(ticket_of('a')), pool_evict('p', fence_of('a')) \gset
SELECT is(take('p', 'b', branch => 'main', share => true), 'exhausted',
          'an evicted session that is guarded is neither joined nor passed on');
COMMIT;

-- pool_sessions and the counters
SELECT now AS before, clock_timestamp() AS started FROM metrics \gset
SELECT pool_define('v', 2, 1) \gset
BEGIN;
SELECT take('v', 'a', 'run', 'main', true), take('v', 'b', NULL, 'main', true, lease => '1 h'),
       take('v', 'c'), take('v', 'd', xact => true), take('v', 'e'), give_back('c') \gset
SELECT remember('m', ticket, fence) FROM pool_maintain('v') \gset
SELECT bag_eq(
    $$SELECT (kind, slot, node, run, branch, lifetime, expires_at > since)::text FROM pool_sessions$$,
    ARRAY['(slot,1,a,run,main,connection,)', '(slot,1,b,,main,lease,t)',
          '(overflow,,d,,,transaction,)', '(maintenance,2,,,,connection,)'],
    'pool_sessions has a row for each ticket');
SELECT ok(bool_and(identity = 'v' AND pid = pg_backend_pid() AND fence = fence_of(coalesce(node, 'm'))
                   AND since BETWEEN :'started' AND clock_timestamp()),
          'with who took it and when') FROM pool_sessions;
SELECT is_empty('SELECT FROM pool_sessions AS s, holders WHERE strpos(s::text, ticket) > 0',
                'and never the ticket');
SELECT is((now->metric)::int - (:'before'::jsonb->metric)::int, rise, 'stats counts ' || metric)
FROM metrics, (VALUES ('entries', 3), ('tickets', 4), ('opened', 3), ('exhausted', 1))
    AS v(metric, rise);
COMMIT;
SELECT lapse('b') \gset
SELECT is((now->'lapsed')::int - (:'before'::jsonb->'lapsed')::int, 1, 'stats counts lapsed')
FROM metrics;

-- reset
SELECT admit('v', 'placed', 'r'), admit('v', 'held', 'r') \gset
SELECT is(reset('pool'), 4::bigint, 'reset counts the sessions and nodes that went');
SELECT ok(has_ended(ticket_of('a')) AND has_ended(ticket_of('m')), 'it ends their tickets');
SELECT is(placed_nodes('r') || held_nodes('r'), '', 'forgets the nodes');
SELECT is(counts('v'), 'admits 3', 'and keeps the definitions');

SELECT * FROM finish();
