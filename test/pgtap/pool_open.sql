-- What pool_open hands out, and what pool_capacity says about it.
\ir ../lib/pool.sql
SELECT no_plan();

-- The order of outcomes
SELECT pool_define('p', 2, 1) \gset
SELECT is(c::text, '(p,2,0,0,0,0,1,0,0,0,3,t)', 'a new pool has room but no slots yet')
FROM pool_capacity('p') AS c;
SELECT is(take_each('p', 'a', 'b', 'c', 'd'), 'slot 1 cold, slot 2 cold, overflow, exhausted',
          'slots are numbered from 1, then comes overflow, then a refusal');
SELECT is(c::text, '(p,2,2,0,2,0,1,1,0,0,0,f)', 'a full pool admits nobody')
FROM pool_capacity('p') AS c;
SELECT is(to_jsonb(o), '{"outcome": "exhausted", "ticket": null, "slot": null, "warm": null,
    "fence": null, "hold": {"kind": "workspace", "identity": "p", "pool": 2, "slots": 2,
    "idle": 0, "maintaining": 0, "overflow": 1, "overflow_in_use": 1}}',
    'a refusal has its reading and nothing else') FROM pool_open('p') AS o;
SELECT ok(give_back('c'), 'an overflow session closes');
SELECT (outcome, slot, warm, hold)::text AS spilled,
       remember('c', ticket, fence) FROM pool_open('p') \gset
SELECT is(:'spilled'::text, '(overflow,,f,)', 'overflow has no slot and is cold');
SELECT ok(give_back('b', 'c', 'a'), 'all close');
SELECT is(counts('p'), 'slots 2, idle 2, admits 3', 'closed slots stay, idle');
SELECT is(take_each('p', 'a', 'b'), 'slot 1 warm, slot 2 warm',
          'the lowest idle slot goes first, not the longest idle');
SELECT give_back('a', 'b') \gset
SELECT is(take('p', 'a'), 'slot 1 warm', 'nor the last closed');

SELECT pool_define('lazy', 5), take('lazy', 'a'), give_back('a') \gset
SELECT is(take('lazy', 'a'), 'slot 1 warm', 'an idle slot is reused before a new one is made');
SELECT (pool_open('lazy')).* \gset
SELECT is(counts('lazy'), 'slots 2, in_use 2, admits 3', '(pool_open()).* opens once');

-- Limits
SELECT pool_define('no slots', 0, 2), pool_define('paused', 0) \gset
SELECT is(take_each('no slots', 'a', 'b', 'c'), 'overflow, overflow, exhausted',
          'pool 0 has overflow only');
SELECT is(take('paused', 'a'), 'exhausted', 'pool 0 with overflow 0 is paused');

SELECT pool_define('open', 1, 3, unlimited => true) \gset
SELECT is(count(*) FILTER (WHERE take('open', 'u' || n) = 'overflow'), 199::bigint,
          'unlimited lifts the bound') FROM generate_series(1, 200) AS n;
SELECT is(c::text, '(open,1,1,0,1,0,,199,0,0,,t)', 'and overflow and admits read NULL')
FROM pool_capacity('open') AS c;

-- A branch returns to its slot
SELECT pool_define('b', 3), take('b', 'x', branch => 'x'), take('b', 'y', branch => 'y'),
       take('b', 'z', branch => 'z'), give_back('x', 'y', 'z') \gset
SELECT is(take('b', 'z', branch => 'z'), 'slot 3 warm', 'a branch gets the slot it last used');
SELECT is(take('b', 'z2', branch => 'z'), 'slot 1 warm', 'or the lowest, if that one is busy');
SELECT give_back('z', 'z2'), take('b', 'a'), take('b', 'b'), give_back('a', 'b') \gset
SELECT is(take('b', 'y', branch => 'y'), 'slot 2 warm', 'also after another has used it');
SELECT is(take('b', 'z', branch => 'z'), 'slot 1 warm', 'only its latest slot counts');
SELECT give_back('y', 'z') \gset
SELECT is(take('b', 'Y', branch => 'Y'), 'slot 1 warm', 'branch names are not folded');
SELECT give_back('Y') \gset
SELECT count(take('b', 'a', branch => n::text) || give_back('a')) FROM generate_series(1, 64) AS n \gset
SELECT is(take('b', 'y', branch => 'y'), 'slot 1 warm', '64 later branches displace an old one');

-- Shared sessions
SELECT pool_define('s', 1), take('s', 'first', branch => 'main', share => true) \gset
SELECT is((admits, admitted)::text, '(0,t)', 'a branch that would resume is admitted with no room')
FROM pool_capacity('s', 'main', true);
SELECT is(take('s', 'second', branch => 'main', share => true), 'resumed 1 warm',
          'it joins the session in a full pool');
SELECT is(fence_of('second'), fence_of('first'), 'with the same fence');
SELECT isnt(ticket_of('second'), ticket_of('first'), 'and its own ticket');
SELECT is(counts('s'), 'slots 1, in_use 1', 'using no capacity');
SELECT is(take('s', 'a', branch => 'main'), 'exhausted', 'a caller without share does not join');
SELECT is(take('s', 'a', branch => 'other', share => true), 'exhausted', 'nor another branch');
SELECT is(take('s', 'a', share => true), 'exhausted', 'nor no branch');
SELECT ok(give_back('first') AND NOT give_back('first'), 'the opener leaves, once');
SELECT is(counts('s'), 'slots 1, in_use 1', 'the session outlives its opener');
SELECT ok(give_back('second'), 'the last ticket closes');
SELECT is(counts('s'), 'slots 1, idle 1, admits 1', 'and ends the session');
SELECT is(take('s', 'third', branch => 'main', share => true), 'slot 1 warm',
          'an ended session is not resumed');
SELECT give_back('third'), take('s', 'private', branch => 'main') \gset
SELECT is(take('s', 'a', branch => 'main', share => true), 'exhausted',
          'a session opened without share is not joined');
SELECT give_back('private'), take('s', 'no branch', share => true) \gset
SELECT is(take('s', 'a', share => true), 'exhausted', 'nor is one that has no branch');

SELECT pool_define('roomy', 2), take('roomy', 'a', branch => 'main', share => true) \gset
SELECT is(take('roomy', 'b', branch => 'main', share => true), 'resumed 1 warm',
          'a resume comes before a free slot');
SELECT pool_define('spill', 0, 1) \gset
SELECT is(take('spill', 'a', branch => 'main', share => true), 'overflow',
          'a branch is not shared between identities');
SELECT is(take('spill', 'b', branch => 'main', share => true), 'resumed',
          'an overflow session can be joined');

-- Fences and tickets
SELECT pool_define('f', 1, 1) \gset
CREATE TABLE series (n serial, ticket text, fence bigint);
DO $$
BEGIN
    FOR n IN 1..100 LOOP
        INSERT INTO series (ticket, fence) SELECT ticket, fence FROM pool_open('f');
        INSERT INTO series (ticket, fence) SELECT ticket, fence FROM pool_open('f');
        PERFORM pool_close(ticket) FROM (SELECT * FROM series ORDER BY series.n DESC LIMIT 2) AS s;
        IF n % 10 = 0 THEN
            PERFORM pool_drop('f'), pool_define('f', 1, 1);
            COMMIT;
        END IF;
    END LOOP;
END $$;
SELECT is(count(*) FILTER (WHERE fence > previous AND fence < 2 ^ 53), 200::bigint,
          'fences rise with every session, also across a drop')
FROM (SELECT fence, lag(fence, 1, 0::bigint) OVER (ORDER BY n) AS previous FROM series) AS s;
SELECT is(count(DISTINCT ticket), 200::bigint, 'tickets are short ASCII and never repeat')
FROM series WHERE ticket ~ '^[!-~]{1,64}$';

-- Names
SELECT is(array_agg(pool_define(name, 1)), '{t,t,t,t}', 'identities are neither trimmed nor folded')
FROM unnest(ARRAY['n', 'N', 'n ', repeat('é', 512)]) AS name;
SELECT is(take(identity, 'a'), 'slot 1 cold', 'and each has its own slots')
FROM unnest(ARRAY['n', 'N', 'n ', repeat('é', 512)]) AS identity;
SELECT throws_ok(format('SELECT %s', call), '42704', NULL, call || ' needs a defined pool')
FROM unnest(ARRAY[$$pool_open('x')$$, $$pool_open('x', wait => '1 h')$$, $$pool_maintain('x')$$,
                  $$pool_capacity('x')$$, $$pool_evict('x', 1)$$,
                  $$pool_requeue('x', 'n', 'r')$$]) AS call;

SELECT * FROM finish();
