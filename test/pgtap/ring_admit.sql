-- Admitting, listing and forgetting, with the default settings.
\ir ../lib/ring.sql
\ir ../lib/metric.sql
SELECT no_plan();

SELECT is(ARRAY[current_setting('morphreg.ring_capacity'), current_setting('morphreg.ring_ttl'),
                current_setting('morphreg.ring_max_actors')], '{64,30min,4096}', 'the defaults');
SELECT metric('ring', 'memory_used') AS memory, metric('ring', 'admitted') AS admitted,
       metric('ring', 'entries') AS entries, metric('ring', 'rings') AS rings \gset

-- Order and names
SELECT is(ring('ann'), '', 'an unknown actor has an empty ring');
SELECT ok(bool_and(ring_admit('app', 'ann', id, name)), 'admission returns true')
FROM (VALUES (1, 'one'), (2, NULL), (3, 'three')) AS v(id, name);
SELECT is(ring('ann'), '3=three 2 1=one', 'the most recent comes first');
SELECT ring_admit('app', 'ann', '1'::text) \gset
SELECT is(ring('ann'), '1=one 3=three 2', 'a repeat moves to the front, and NULL keeps the name');
SELECT ring_admit('app', 'ann', 3::bigint, 'drei') \gset
SELECT is(ring('ann'), '3=drei 1=one 2', 'a new name replaces the old one');
SELECT is((metric('ring', 'admitted') - :admitted, metric('ring', 'entries') - :entries,
           metric('ring', 'rings') - :rings)::text, '(5,3,1)', 'stats count touches, ids and rings');
SELECT is(ARRAY(SELECT id FROM ring_snapshot('app', 'ann', max_rows)), ids,
          format('max_rows => %L', max_rows))
FROM (VALUES (0, '{}'::text[]), (2, '{3,1}'), (99, '{3,1,2}'), (NULL, '{3,1,2}')) AS v(max_rows, ids);

CREATE TABLE unread AS SELECT * FROM ring_snapshot('app', 'ann');
SELECT id FROM ring_resolve('app', 'ann', '2') \gset
SELECT results_eq($$SELECT * FROM ring_snapshot('app', 'ann')$$, 'TABLE unread', 'reading refreshes nothing');
SELECT results_eq('TABLE rings', $$SELECT 'app', 'ann', 3::bigint, max(touched_at) FROM unread$$,
                  'the view sums the ring up');

SELECT ring_admit('app', 'types', 'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'::uuid) AS a,
       ring_admit('app', 'types', 1.50) AS b, ring_admit('app', 'types', -9223372036854775807) AS c,
       ring_admit('app', 'types', 'v'::varchar) AS d, ring_admit('app', 'types', 'Literal') \gset
SELECT is(ring('types'), 'Literal v -9223372036854775807 1.50 a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11',
          'an id is kept as its text form');

DO $$
BEGIN
    FOR id IN 1..66 LOOP
        PERFORM ring_admit('app', 'busy', id), ring_admit('app', 'busy', 1);
        COMMIT;
    END LOOP;
END $$;
SELECT is(ARRAY(SELECT id::int FROM ring_snapshot('app', 'busy')), 1 || ARRAY(SELECT generate_series(66, 4, -1)),
          'a full ring drops the id touched longest ago');

-- Forgetting
SELECT ring_admit('app', 'bob', 1, 'uno') \gset
SELECT ok(ring_forget('app', 'ann', 1), 'forget finds an id');
SELECT ok(NOT ring_forget('app', 'ann', 1), 'once');
SELECT is(ARRAY[ring('ann'), ring('bob')], '{3=drei 2,1=uno}', 'in that actor''s ring alone');
SELECT ring_admit('app', 'ann', 1) \gset
SELECT is(ring('ann'), '1 3=drei 2', 'and its name goes with it');
SELECT ok(ring_forget('app', 'types', 'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'::uuid), 'it takes a uuid');
SELECT is(ring_clear('app', 'ann'), 3::bigint, 'clear says how many went');
SELECT is(ARRAY[ring('ann'), ring('bob')], '{"",1=uno}', 'and spares other actors');
SELECT is((ring_clear('app', 'ann'), ring_forget('app', 'ann', 1))::text, '(0,f)', 'an empty ring has none to lose');
SELECT ring_forget('app', 'bob', 1) \gset
SELECT bag_eq('SELECT actor FROM rings', ARRAY['types', 'busy'], 'an emptied ring is freed');
SELECT is(reset('ring'), 68::bigint, 'reset says how many ids went');
SELECT is(metric('ring', 'memory_used'), :memory::bigint, 'and frees their memory');

-- Names of rings
CREATE TABLE owners (n serial, namespace text, actor text);
INSERT INTO owners (namespace, actor) VALUES ('ab', 'c'), ('a', 'bc'), ('', 'abc'), ('AB', 'c'),
    ('ab', 'C'), ('ab', 'c '), (repeat('n', 1024), repeat('a', 1024)),
    (repeat('n', 1024), repeat('a', 1023) || 'b');
SELECT count(ring_admit(namespace, actor, n)) FROM owners \gset
SELECT bag_eq('SELECT n, id::int FROM owners, ring_snapshot(namespace, actor)', 'SELECT n, n AS id FROM owners',
              'a namespace or actor that differs in any byte has its own ring');
SELECT count(ring_admit('app', 'ids', id)) FROM unnest('{a,A,"a ",1,01}'::text[]) AS id \gset
SELECT is(ring('ids'), '01 1 a  A a', 'ids are not trimmed or folded');

-- Admission forgives
SELECT reset('ring') \gset
CREATE TABLE unusable (what text, namespace text, actor text, id text);
INSERT INTO unusable VALUES
    ('a NULL namespace', NULL, 'a', 'i'), ('a long namespace', repeat('n', 1025), 'a', 'i'),
    ('a NULL actor', 'app', NULL, 'i'), ('an empty actor', 'app', '', 'i'),
    ('a long actor', 'app', repeat('é', 513), 'i'), ('a NULL id', 'app', 'a', NULL),
    ('an empty id', 'app', 'a', ''), ('a long id', 'app', 'a', repeat('i', 1025));
SELECT metric('ring', 'skipped') AS skipped \gset
SELECT is(ring_admit(namespace, actor, id, 'name'), false, what || ' is skipped') FROM unusable;
SELECT is(metric('ring', 'skipped') - :skipped, 8::bigint, 'and counted');
SELECT is(ring_observe(namespace, actor, 'merge', jsonb_build_object('kept_id', gen_random_uuid())),
          0::bigint, 'ring_observe skips ' || what) FROM unusable WHERE id = 'i';
SELECT is(metric('ring', 'skipped') - :skipped, 13::bigint, 'and counts it');
SELECT is_empty('TABLE rings', 'nothing skipped was kept');

CREATE TABLE long_names (id text, given text, kept text);
INSERT INTO long_names VALUES
    (repeat('i', 1024), repeat('n', 1024), repeat('n', 1024)),
    ('ascii', repeat('n', 2000000), repeat('n', 1024)),
    ('three bytes', repeat('€', 400), repeat('€', 341)),
    ('four bytes', 'x' || repeat('😀', 256), 'x' || repeat('😀', 255));
SELECT count(ring_admit('app', 'long', id, given)) FROM long_names \gset
SELECT bag_eq($$SELECT id, name FROM ring_snapshot('app', 'long')$$, 'SELECT id, kept FROM long_names',
              'a name is cut to 1,024 bytes, between characters');

-- Pending touches. pgTAP keeps its count in a table, so no test runs in what is rolled back.
SELECT ring_admit('app', 'tx', 1, 'one') AS a, ring_admit('app', 'tx', 2, 'two') \gset
BEGIN;
SELECT clock_timestamp() AS called \gset
SELECT ring_admit('app', 'tx', 3, 'three') AS a, ring_admit('app', 'tx', 1) \gset
SELECT is(ring('tx'), '1=one 3=three 2=two', 'a transaction sees its touches on top of the ring');
SELECT is((SELECT id FROM ring_resolve('app', 'tx', 'THREE')), '3', 'and resolves them');
SELECT ok(touched_at BETWEEN :'called' AND clock_timestamp(), 'with the time of the call')
FROM ring_snapshot('app', 'tx', 1);
SELECT clock_timestamp() AS committing \gset
COMMIT;
SELECT is(ring('tx'), '1=one 3=three 2=two', 'the commit applies them in call order');
SELECT ok(touched_at >= :'committing', 'with the time of the commit') FROM ring_snapshot('app', 'tx', 1);

BEGIN;
SELECT ring_admit('app', 'tx', 4) AS a, ring_admit('app', 'tx', 2, 'zwei') \gset
SAVEPOINT s;
SELECT ring_forget('app', 'tx', 4) AND ring_forget('app', 'tx', 2) AS forgotten \gset
ROLLBACK TO s;
SELECT ok(:'forgotten', 'forget finds pending touches');
SELECT ring_admit('app', 'tx', 2) \gset
COMMIT;
SELECT is(ring('tx'), '2 1=one 3=three', 'and drops them for good, but not later ones');

BEGIN;
SELECT ring_admit('app', 'tx', 1) AS a, ring_admit('app', 'tx', 5) AS b, ring_admit('app', 'other', 1) \gset
SELECT is(ring_clear('app', 'tx'), 4::bigint, 'clear counts each id once, pending or not');
COMMIT;
SELECT is(ARRAY[ring('tx'), ring('other')], '{"",1}', 'and drops that ring''s pending touches');

BEGIN;
SELECT ring_admit('app', 'tx', 1), reset('ring') \gset
COMMIT;
SELECT is_empty('TABLE rings', 'so does reset');

BEGIN READ ONLY;
SELECT ring_admit('app', 'reader', 1), pg_current_xact_id_if_assigned() IS NULL AS wrote_nothing \gset
COMMIT;
SELECT is((ring('reader'), :'wrote_nothing'::boolean)::text, '(1,t)', 'a read-only transaction can admit');

SELECT * FROM finish();
