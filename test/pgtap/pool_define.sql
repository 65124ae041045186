-- Defining, resizing and dropping, as one connection sees them.
\ir ../lib/pool.sql
CREATE FUNCTION limits(identity text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT (c.pool, c.overflow)::text FROM pool_capacity(identity) AS c);
EXCEPTION WHEN undefined_object THEN
    RETURN 'undefined';
END $$;
SELECT no_plan();

SELECT ok(pool_define('p', 2), 'pool_define is true for a new identity');
SELECT ok(NOT pool_define('p', 2), 'and false for a known one');
SELECT pool_define('nulls', 1, NULL, NULL), pool_define('open', 1, unlimited => true),
       pool_define('largest', 1000000, 1000000) \gset
SELECT results_eq('SELECT p::text COLLATE "default" FROM pools AS p ORDER BY identity',
    ARRAY['(largest,1000000,1000000)', '(nulls,1,0)', '(open,1,)', '(p,2,0)'],
    'definitions are rows; overflow defaults to 0, and unlimited is NULL');
SELECT is(counts('largest'), 'admits 2000000', 'the largest pool works');
SELECT throws_ok(format($$SELECT pool_define('p', %s)$$, sizes), '22023', NULL,
                 'the sizes ' || sizes || ' are refused')
FROM unnest(ARRAY['1000001', '1, 1000001', '-1', '1, -1', '4294967297']) AS sizes;
SELECT is(limits('p'), '(2,0)', 'and change nothing');

-- Growing
SELECT take_each('p', 'a', 'b'), pool_define('p', 3, 1) \gset
SELECT is(take_each('p', 'c', 'd', 'e'), 'slot 3 cold, overflow, exhausted', 'growing makes room');

-- Shrinking
SELECT pool_define('p', 1, 0) \gset
SELECT is(counts('p'), 'slots 3, in_use 3, overflow_in_use 1', 'shrinking evicts nobody');
SELECT ok(bool_and(guard(ticket_of(holder))), 'every ticket still holds')
FROM unnest('{a,b,c,d}'::text[]) AS holder;
SELECT give_back('a', 'b') \gset
SELECT is(counts('p'), 'slots 1, in_use 1, overflow_in_use 1', 'surplus slots go as they close');
SELECT give_back('c') \gset
SELECT is(take('p', 'e'), 'exhausted', 'surplus overflow keeps even an idle slot from opening');
SELECT give_back('d') \gset
SELECT is(take_each('p', 'e', 'f'), 'slot 3 warm, exhausted', 'the last slot keeps its number');
SELECT pool_define('p', 3) \gset
SELECT is(take_each('p', 'f', 'g', 'h'), 'slot 1 cold, slot 2 cold, exhausted',
          'new slots take the lowest free numbers');

SELECT pool_define('q', 4), take_each('q', 'a', 'b', 'c', 'd'), give_back('a', 'b', 'c') \gset
SELECT pool_define('q', 2) \gset
SELECT is(counts('q'), 'slots 2, idle 1, in_use 1, admits 1', 'surplus idle slots go at once');
SELECT pool_define('q', 4) \gset
SELECT is(take_each('q', 'a', 'b', 'c'), 'slot 1 warm, slot 2 cold, slot 3 cold', 'highest first');
SELECT pool_define('q', 1, 3) \gset
SELECT is(take('q', 'e'), 'exhausted', 'surplus slots count against free overflow');
SELECT give_back('a') \gset
SELECT is(take_each('q', 'e', 'f'), 'overflow, exhausted', 'so the total stays within the sum');

SELECT pool_define('open', 1, unlimited => true), take_each('open', 'a', 'b', 'c') \gset
SELECT pool_define('open', 1, 1) \gset
SELECT is(take('open', 'd'), 'exhausted', 'an unlimited pool can be bounded again');

-- Dropping
SELECT ok(NOT pool_drop('unknown'), 'pool_drop is false for an unknown identity');
SELECT pool_define('d', 1), take('d', 'a') \gset
SELECT throws_ok($$SELECT pool_drop('d')$$, '55006', NULL, 'a pool in use cannot be dropped');
SELECT give_back('a') \gset
SELECT remember('m', ticket, fence) FROM pool_maintain('d') \gset
SELECT throws_ok($$SELECT pool_drop('d')$$, '55006', NULL, 'nor one under maintenance');
SELECT lapse('m'), admit('d', 'placed', 'r'), admit('d', 'held', 'r') \gset
SELECT ok(pool_drop('d'), 'a lapsed lease, a placement and a hold do not stop a drop');
SELECT is(limits('d'), 'undefined', 'the identity is gone');
SELECT is_empty($$SELECT FROM pools WHERE identity = 'd'$$, 'with its row');
SELECT is(placed_nodes('r') || held_nodes('r'), '', 'its placements and its holds');
SELECT is(pool_next_read('r'), NULL, 'so its scheduler has nothing to wait for');
SELECT ok(pool_define('d', 1), 'it can be defined anew');
SELECT is(counts('d'), 'admits 1', 'and starts empty');

-- Transactions
BEGIN;
SELECT pool_define('t', 1), take_each('t', 'a', 'b') AS opened, admit('t', 'n', 'r') \gset
ROLLBACK;
SELECT is(:'opened'::text, 'slot 1 cold, exhausted', 'a transaction opens its own new pool');
SELECT is(limits('t'), 'undefined', 'which a rollback removes');
SELECT is_empty($$SELECT FROM pool_sessions WHERE identity = 't'$$, 'with its sessions');
SELECT is(ARRAY[:'admit', held_nodes('r')], '{held,""}', 'and its holds');

SELECT pool_define('t', 2), take_each('t', 'a', 'b'), give_back('a', 'b') \gset
BEGIN;
SELECT pool_define('t', 0), take('t', 'a') AS opened \gset
ROLLBACK;
SELECT is(:'opened'::text, 'exhausted', 'a transaction obeys its own shrink');
SELECT is(counts('t'), 'slots 2, idle 2, admits 2', 'which, rolled back, costs no warm slot');

BEGIN;
SELECT pool_define('t', 3), take_each('t', 'a', 'b', 'c') AS opened \gset
ROLLBACK;
SELECT is(:'opened'::text, 'slot 1 warm, slot 2 warm, slot 3 cold', 'it can use its own growth');
SELECT is(counts('t'), 'slots 2, idle 2, admits 2', 'which, rolled back, leaves no extra slot');

SELECT admit('t', 'placed', 'r') \gset
BEGIN;
SELECT pool_drop('t'), limits('t') AS inside, admit('t', 'n', 'r'), pool_drop('t') AS again \gset
ROLLBACK;
SELECT is(ARRAY[:'inside', :'admit', :'again'], '{undefined,unread,f}',
          'a transaction sees its own drop');
SELECT is(counts('t'), 'slots 2, idle 2, placements 1, admits 1', 'which, rolled back, loses nothing');

BEGIN;
SELECT pool_drop('t') \gset
SELECT ok(pool_define('t', 5), 'a pool dropped in this transaction is new again');
COMMIT;
SELECT is(counts('t'), 'admits 5', 'and has nothing of the old one');

BEGIN;
SELECT pool_define('brief', 1), pool_drop('brief') \gset
COMMIT;
SELECT is(limits('brief'), 'undefined', 'a pool defined and dropped at once never exists');

-- Savepoints
BEGIN;
SELECT pool_define('t', 6) \gset
SAVEPOINT outer_one;
SELECT pool_define('t', 7) \gset
SAVEPOINT inner_one;
SELECT pool_drop('t'), pool_define('inner', 1) \gset
ROLLBACK TO inner_one;
SELECT limits('t') AS after_inner, pool_define('t', 8) \gset
RELEASE inner_one;
SELECT limits('t') AS after_release \gset
ROLLBACK TO outer_one;
SELECT is(ARRAY[:'after_inner', :'after_release', limits('t')], ARRAY['(7,0)', '(8,0)', '(6,0)'],
          'each savepoint restores the limits it began with');
COMMIT;
SELECT is(ARRAY[limits('t'), limits('inner')], ARRAY['(6,0)', 'undefined'],
          'and only what is left commits');
SELECT is(state_of($$SELECT pool_define('t', 9), pool_open('unknown')$$) || limits('t'),
          '42704(6,0)', 'an exception block undoes a resize');
SELECT is(state_of($$SELECT pool_define('t', 9)$$), '00000', 'one that ends well');
SELECT is(limits('t'), '(9,0)', 'keeps it');

SELECT is_empty($$SELECT identity FROM pools WHERE limits(identity) <> (pool, overflow)::text$$,
                'the table and the pools agree');
SELECT * FROM finish();
