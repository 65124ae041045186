-- Roots and the stored tree. test/t/chain_tlog.pl checks the paths.
BEGIN;
\ir ../lib/chain.sql
SELECT no_plan();

SELECT is_empty($$SELECT size FROM chain_root('event', 'a') UNION ALL SELECT size FROM chain_proof('event', 'a', 1)
                  UNION ALL SELECT size FROM chain_consistency('event', 'a', 1)$$, 'an empty chain gives no row');

SELECT append_many('a', 100), append_and_roll_back('a', 100), append_many('a', 200) \gset
CREATE TABLE roots AS SELECT n, expected_root((leaves('a'))[:n]) AS root
FROM unnest('{1, 2, 3, 63, 64, 65, 127, 128, 129, 192, 255, 256, 257, 300}'::int[]) AS n;
CREATE VIEW wrong_roots AS
SELECT count(*) FROM roots AS r WHERE root <> (SELECT root FROM chain_root('event', 'a', size => n));

SELECT is(count, 0::bigint, 'roots are those of RFC 6962') FROM wrong_roots;
SELECT is(chain_root('event', 'a')::text, format('(300,%s)', root), 'size defaults to the head')
FROM roots WHERE n = 300;
SELECT is(path, '{}', 'a tree is consistent with itself') FROM chain_consistency('event', 'a', 300);
SELECT throws_ok('SELECT ' || call, '22023', NULL, call) FROM unnest(ARRAY[
    $$chain_root('event', 'a', size => 0)$$, $$chain_root('event', 'a', size => 301)$$,
    $$chain_proof('event', 'a', 0)$$, $$chain_proof('event', 'a', 301)$$,
    $$chain_proof('event', 'a', 9, size => 8)$$, $$chain_consistency('event', 'a', 0)$$,
    $$chain_consistency('event', 'a', 9, size => 8)$$]) AS call;

CREATE FUNCTION records_read(query text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    before bigint := pg_stat_get_xact_tuples_returned('chain_records_pkey'::regclass);
BEGIN
    EXECUTE query;
    RETURN pg_stat_get_xact_tuples_returned('chain_records_pkey'::regclass) - before;
END $$;
SELECT append_many('long', 5000) \gset
SELECT cmp_ok(records_read($$SELECT chain_proof('event', 'long', 1234)$$), '<=', 130::bigint,
              'a proof reads two blocks of records at most');

SELECT throws_ok(change, '42501', NULL, change)
FROM unnest('{chain_tree, chain_erased, tracked_records}'::text[]) AS name,
     unnest(ARRAY['DELETE FROM ' || name, 'TRUNCATE ' || name, 'UPDATE ' || name || ' SET seq = 0']) AS change;
SELECT is(after(format('ALTER TABLE %s ENABLE TRIGGER append_only', name),
                $$SELECT string_agg(item, ',') FROM check_install() WHERE NOT ok AND item ~ '^table'$$),
          'table ' || name, 'check_install watches the trigger of ' || name)
FROM unnest('{chain_tree, chain_erased, tracked_records}'::text[]) AS name;

ALTER TABLE chain_tree DISABLE TRIGGER append_only;
ALTER TABLE chain_records DISABLE TRIGGER append_only;
SELECT is(after(change), expected, name) FROM (VALUES
    ('an edited node', $$UPDATE chain_tree SET hashes = sha256('') WHERE seq = 192$$, '(f,300,191,192,tree_mismatch)'),
    ('an edited upper node', $$UPDATE chain_tree SET hashes = substr(hashes, 1, 64) || sha256('') WHERE seq = 256$$,
     '(f,300,255,256,tree_mismatch)'),
    ('a node out of place', 'UPDATE chain_tree SET seq = 65 WHERE seq = 64', '(f,300,64,65,tree_mismatch)'),
    ('a node past the head', 'DELETE FROM chain_records WHERE seq > 200', '(f,200,200,256,tree_mismatch)'),
    ('a missing node is no fault', 'DELETE FROM chain_tree WHERE seq = 128', '(t,300,300,,)'))
    AS v (name, change, expected);
SELECT is(after('DELETE FROM chain_records WHERE seq = 5', $$SELECT chain_proof('event', 'a', 6)$$), 'XX001',
          'no proof is made up over a missing record');
SELECT is(after('DELETE FROM chain_records WHERE seq = 290', $$SELECT append_many('a', 100)$$), '400',
          'but appends go on');

-- As after the restore of a dump from before there were trees.
CREATE TABLE built AS TABLE chain_tree;
TRUNCATE chain_tree;
SELECT is(count, 0::bigint, 'roots are right with no stored nodes') FROM wrong_roots;
SELECT is(verdict('a'), '(t,300,300,,)', 'and the chain verifies');
SELECT is(after($$SELECT append_many('a', 20)$$, $$SELECT count(*) || verdict('a') FROM chain_tree$$),
          '5(t,320,320,,)', 'appends catch up');
SELECT is(chain_build_trees(), count(*), 'and so does chain_build_trees') FROM built;
SELECT bag_eq('TABLE chain_tree', 'TABLE built', 'with the same nodes');
SELECT is(chain_build_trees(), 0::bigint, 'once');

SELECT * FROM finish();
ROLLBACK;
