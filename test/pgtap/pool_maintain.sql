-- Maintenance claims.
\ir ../lib/pool.sql
-- Returns the claimed slot, or NULL.
CREATE FUNCTION claim(holder text, older_than interval DEFAULT NULL, xact boolean DEFAULT NULL)
RETURNS int LANGUAGE sql AS $$
    SELECT slot FROM pool_maintain('p', older_than, NULL, xact), remember(holder, ticket, fence)
$$;
SELECT no_plan();

SELECT pool_define('p', 3) \gset
SELECT is_empty($$SELECT * FROM pool_maintain('p')$$, 'maintenance makes no slot');
SELECT take_each('p', 'a', 'b', 'c') \gset
SELECT is(claim('m'), NULL, 'and takes no busy one');

SELECT give_back('b') \gset
SELECT is(claim('m', '1 year'), 2, 'a slot that was never maintained is due');
SELECT cmp_ok(fence_of('m'), '>', fence_of('c'), 'a claim has a new fence');
SELECT is(counts('p'), 'slots 3, in_use 2, maintaining 1', 'and is counted apart');
SELECT is(hold->>'maintaining', '1', 'an open is refused meanwhile') FROM pool_open('p');
SELECT is(claim('second'), NULL, 'so is another claim');
SELECT throws_ok($$SELECT pool_maintain('p', '-1 s')$$, '22023', NULL, 'older_than is not negative');
SELECT ok(give_back('m'), 'pool_close ends the claim');
SELECT is(claim('m', '1 h'), NULL, 'and stamps the slot');
SELECT is(take('p', 'b'), 'slot 2 warm', 'which is warm');
SELECT give_back('b', 'c'), pg_sleep(0.002) \gset
SELECT is(claim('m'), 3, 'a slot that was never maintained comes first');
SELECT give_back('m', 'a'), claim('m'), give_back('m') \gset
SELECT is(array_agg(claim('m') * give_back('m')::int), '{2,3,1,2,3,1}',
          'then the least recently maintained') FROM generate_series(1, 6);
SELECT take_each('p', 'a', 'b'), give_back('b', 'a'), pg_sleep(0.002) \gset
SELECT is(claim('m', '1 ms'), 2, 'a slot falls due in time, and an ordinary close stamps nothing');
SELECT give_back('m') \gset

-- Claims that do not end well
SELECT pool_drop('p'), pool_define('p', 1) \gset
SELECT take('p', 'a'), give_back('a'), claim('m'), lapse('m') \gset
SELECT ok(NOT give_back('m'), 'a claim can lapse');
SELECT is(take('p', 'a'), 'slot 1 cold', 'which leaves the slot cold');
SELECT give_back('a') \gset
BEGIN;
SELECT claim('m', '1 h') AS claimed \gset
ROLLBACK;
SELECT is(:claimed, 1, 'and still due');
BEGIN;
SELECT is(claim('m', '1 h', xact => true), 1, 'as does a rollback');
COMMIT;
SELECT is(claim('m', '1 h'), NULL, 'the commit of a transaction''s claim stamps the slot');
SELECT is(take('p', 'a'), 'slot 1 warm', 'and makes it warm again');
SELECT give_back('a') \gset
SELECT fence FROM pool_maintain('p', lease => '1 h') \gset
SELECT is(lifetime, 'lease', 'a claim can be leased') FROM pool_sessions;
SELECT ok(pool_evict('p', :fence), 'and evicted');

-- Room that is spoken for
SELECT admit('p', 'n', 'r') \gset
SELECT is(claim('m'), NULL, 'a slot promised to a placement is not claimed');
SELECT pool_define('p', 2) \gset
SELECT is(claim('m'), 1, 'unless the placement has other room');
SELECT is(take('p', 'n', 'r'), 'slot 2 cold', 'which it then gets');
SELECT pool_define('p', 2, 1) \gset
SELECT is(take_each('p', 'a', 'b'), 'overflow, exhausted', 'a claim counts towards the total');
SELECT pool_define('p', 1, 1) \gset
SELECT give_back('m') \gset
SELECT is(counts('p'), 'slots 1, in_use 1, overflow_in_use 1', 'a surplus slot goes with its claim');

SELECT * FROM finish();
