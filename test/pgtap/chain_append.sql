-- Appending to a chain and reading its head, on one connection.
BEGIN;
\ir ../lib/chain.sql
SELECT no_plan();

SELECT is_empty($$SELECT * FROM chain_head('event', 'a')$$, 'an empty chain has no head');

CREATE TABLE started AS SELECT clock_timestamp() AS at;
CREATE TABLE returned AS SELECT (chain_append('event', 'a', 'one')).*;
INSERT INTO returned SELECT * FROM chain_append('EVENT', 'a', '', 'some thread');
SELECT results_eq(
    'SELECT * FROM returned ORDER BY seq',
    $$SELECT seq, encode(hash, 'hex'), encode(prev_hash, 'hex'), created_at
      FROM chain_records ORDER BY seq$$,
    'an append runs once, and returns what it stored');
SELECT results_eq(
    'SELECT seq, prev_hash FROM returned ORDER BY seq',
    $$VALUES (1::bigint, repeat('0', 64)), (2, (SELECT hash FROM returned WHERE seq = 1))$$,
    'the first record links to zeros, and the next to the first');
SELECT results_eq(
    'SELECT ROW(chain, thread_key, thread_id, content)::text COLLATE "default"
     FROM chain_records ORDER BY seq',
    ARRAY['(event,-,,one)', '(event,-,"some thread","")'],
    'events of all threads share a chain, and keep their thread');
SELECT ok(bool_and(created_at BETWEEN at AND clock_timestamp()),
          'created_at is the time of the call, not of the transaction')
FROM returned, started;
SELECT results_eq(
    $$SELECT * FROM chain_head('event', 'a', 'another thread')$$,
    'SELECT seq, hash FROM returned WHERE seq = 2',
    'the head is the last record');

SELECT is(array_agg(seq), '{1,1,1,1,1,2}', 'threads that look alike are different chains')
FROM unnest(ARRAY[NULL, '', '-', 'None', 't:', NULL]) AS thread,
     chain_append('memory', 'a', 'x', thread);
SELECT is(array_agg(seq), '{1,1,1,1,1}', 'names are not trimmed, folded or run together')
FROM (VALUES ('ab', 'c'), ('a', 'bc'), ('A', 'bc'), ('a ', 'bc'), ('a', 'bc ')) AS v(a, t),
     chain_append('memory', a, 'x', t);

-- Names that the index cannot compress, and content that goes out of line.
CREATE TABLE big AS
SELECT left(noise, 1024) AS agent, right(noise, 1024) AS thread, noise
FROM (SELECT string_agg(md5(i::text), '') FROM generate_series(1, 40000) AS i) AS n(noise);
SELECT is(array_agg(seq), '{1,2}', 'names of 1,024 bytes and content over 1 MB are taken')
FROM big, unnest(ARRAY[noise, repeat('é', 100000)]) AS content,
     chain_append('memory', agent, content, thread);
SELECT is(v::text, '(t,2,2,,)', 'toasted records verify')
FROM big, chain_verify('memory', agent, thread) AS v;

SELECT is_empty('SELECT seq FROM chain_records r WHERE hash <> expected_hash(r)',
                'every hash follows the documented format');
SELECT bag_eq(
    'SELECT * FROM chain_heads',
    $$SELECT DISTINCT chain, agent_id, thread_key, h.*
      FROM chain_records, chain_head(chain, agent_id, thread_id) AS h$$,
    'chain_heads agrees with chain_head');

-- Within one statement
SELECT is(array_agg(h.seq), '{1,2,3}', 'chain_head sees the appends of its own statement')
FROM generate_series(1, 3) AS i, chain_append('event', 'own', i::text) AS a,
     chain_head('event', 'own', a.hash) AS h;
SELECT is(v.total_records, 4::bigint, 'and so does chain_verify')
FROM chain_append('event', 'own', '4') AS a, chain_verify('event', 'own', a.hash) AS v;
SELECT is(count(*), 4::bigint, 'a scan of the records does not feed on its own appends')
FROM chain_records r, chain_append('event', 'own', r.content) WHERE r.agent_id = 'own';
SELECT is(array_agg(seq), '{1,1,2,2,3,3}', 'one statement can alternate between chains')
FROM generate_series(1, 6) AS i, chain_append('event', 'turn' || i % 2, 'x');

-- Rollbacks, around the length at which the search for the head changes its method
CREATE FUNCTION seq_after_rollback(kept bigint, undone bigint) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    agent text := format('%s+%s', kept, undone);
BEGIN
    PERFORM append_many(agent, kept);
    PERFORM append_and_roll_back(agent, undone);
    RETURN ARRAY[coalesce((SELECT seq FROM chain_head('event', agent)), 0),
                 append_many(agent, 1)];
END $$;
SELECT is_empty(
    $$SELECT kept, undone
      FROM unnest('{0,1,31,32,33,64,65,700}'::bigint[]) AS kept,
           unnest('{1,31,32,33,34,65,100,1000}'::bigint[]) AS undone
      WHERE seq_after_rollback(kept, undone) <> ARRAY[kept, kept + 1]$$,
    'rolled-back appends neither hide the head nor leave a gap');

SELECT append_many('retried', 5) \gset
SELECT count(append_and_roll_back('retried', 1)) FROM generate_series(1, 500) \gset
SELECT is(append_many('retried', 1), 6::bigint, 'nor do many rollbacks of the same seq');

-- The error comes in the append's own query, so no new command begins after it.
CREATE FUNCTION failed_append(agent text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    PERFORM 1 / (seq - seq) FROM chain_append('event', agent, 'x');
EXCEPTION WHEN division_by_zero THEN
    RETURN agent;
END $$;
SELECT is(seq, 7::bigint, 'nor a rollback in the middle of a statement')
FROM failed_append('retried') AS agent, chain_append('event', agent, 'x');

-- Index pages read, which unlike time do not depend on the machine.
CREATE FUNCTION pages_for_head(agent text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    before bigint := pg_stat_get_xact_blocks_fetched('chain_records_pkey'::regclass);
BEGIN
    PERFORM chain_head('event', agent);
    RETURN pg_stat_get_xact_blocks_fetched('chain_records_pkey'::regclass) - before;
END $$;
SELECT left(noise, 400) AS wide FROM big \gset
SELECT append_many(:'wide', 2000) \gset
SELECT ok(pages_for_head(:'wide') BETWEEN 1 AND 6, 'a long chain''s head is one descent away');
SELECT append_and_roll_back(:'wide', 15000) \gset
SELECT cmp_ok(pages_for_head(:'wide'), '<', 400::bigint,
              'the search does not walk some 900 pages of rolled-back appends');

SELECT is_empty(
    $$SELECT agent_id FROM chain_heads WHERE chain = 'event' AND verdict(agent_id) !~ '^\(t'$$,
    'all of these chains verify');

-- The owner may add indexes.
CREATE UNIQUE INDEX ON chain_records (lower(content)) WHERE agent_id = 'indexed';
SELECT append_many('indexed', 1) \gset
SELECT throws_ok($$SELECT append_many('indexed', 1)$$, '23505', NULL,
                 'an added index is kept up, and its violation is no reason to retry');

SELECT throws_ok(statement, '42501', 'chain records cannot be changed or removed',
                 format('%s is refused in the role %s', statement, role))
FROM unnest(ARRAY['origin', 'replica']) AS role,
     set_config('session_replication_role', role, true),
     LATERAL unnest(CASE WHEN set_config = role THEN ARRAY[
         'UPDATE chain_records SET content = content',
         'DELETE FROM chain_records',
         'TRUNCATE chain_records'] END) AS statement;

SELECT * FROM finish();
ROLLBACK;
