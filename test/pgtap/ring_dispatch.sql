-- What a verb and its result admit. In the JSON below, @1 and @2 stand for two UUIDs.
BEGIN;
\ir ../lib/ring.sql
SELECT no_plan();

CREATE FUNCTION expand(template text) RETURNS text RETURN
    replace(replace(template, '@1', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'),
            '@2', 'b1ffcd00-0d1c-4fa9-8c7e-7cc0ce491b22');

CREATE FUNCTION admits(verb text, result text, expected text, why text) RETURNS text LANGUAGE sql AS $$
    SELECT is(string_agg(concat_ws('=', id, name), ' '), expand(expected), why)
    FROM ring_admissions(verb, expand(result)::jsonb)
$$;

\set everything '{"id": "@1", "kind": "entity", "name": "Acme", "kept_id": "@2", "source_id": "@2", "target_id": "@1"}'
CREATE TABLE verbs (verb text, expected text);
INSERT INTO verbs VALUES ('create', '@1=Acme'), ('get', '@1=Acme'), ('update', '@1=Acme'),
    ('delete', '@1=Acme'), ('merge', '@2'), ('link', '@2 @1'), ('search', NULL), ('list', NULL),
    ('gets', NULL), (' get', NULL), ('', NULL), (NULL, NULL);

SELECT admits(verb, :'everything', expected, format('the verb %L', verb)) FROM verbs;
SELECT admits(upper(verb), :'everything', expected, upper(verb) || ' in capitals')
FROM verbs WHERE expected IS NOT NULL;
SELECT admits(verb, result, NULL, format('%s admits nothing from %s', verb, what))
FROM verbs, (VALUES ((:'everything'::jsonb || '{"attempted": 3}')::text, 'a bulk call'),
                    ((:'everything'::jsonb || '{"attempted": null}')::text, 'a null "attempted"'),
                    ('[' || :'everything' || ']', 'an array'), ('"@1"', 'a string'), ('7', 'a number'),
                    ('null', 'JSON null'), (NULL, 'SQL NULL'), ('{}', 'an empty object')) AS v(result, what)
WHERE verb IN ('get', 'merge', 'link');

SELECT admits('get', format('{"id": "@1", "kind": "%s"}', kind), '@1', kind || ' is an entity')
FROM unnest('{entity,concept,document,dataset,project,person,org,artifact,service,resource}'::text[]) AS kind;
SELECT admits('get', '{"id": "@1", ' || fields || '}', expected, fields) FROM (VALUES
    ('"kind": "edge", "entity_type": "x"', NULL),
    ('"kind": "event", "entity_type": "x"', NULL),
    ('"content": "text", "entity_type": "x"', NULL),
    ('"content": null, "kind": "entity"', NULL),
    ('"entity_type": "x"', '@1'),
    ('"entity_type": null', '@1'),
    ('"entity_type": null, "kind": "note"', '@1'),
    ('"entity_type": null, "kind": 7', '@1'),
    ('"kind": "note"', NULL),
    ('"kind": ["entity"]', NULL),
    ('"name": "Acme"', NULL),
    ('"inner": {"entity_type": "x"}', NULL),
    ('"kind": "org", "inner": {"content": 1, "attempted": 1}', '@1'),
    ('"kind": "org", "name": " \t Acme  Ltd\n"', '@1=Acme  Ltd'),
    ('"kind": "org", "name": " \t"', '@1'),
    ('"kind": "org", "name": ""', '@1'),
    ('"kind": "org", "name": null', '@1'),
    ('"kind": "org", "name": 7', '@1'),
    ('"kind": "org", "name": ["Acme"]', '@1')) AS v(fields, expected);

SELECT admits('merge', format('{"kept_id": %s}', id), expected, 'the id ' || id) FROM (VALUES
    ('"A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"', '@1'), ('"a0eebc999c0b4ef8bb6d6bb9bd380a11"', '@1'),
    ('"{@1}"', '@1'), ('"urn:uuid:@1"', '@1'),
    ('"{@1"', NULL), ('"(@1)"', NULL), ('" @1"', NULL), ('"@10"', NULL), ('"urn:uuid:"', NULL),
    ('"a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a1"', NULL), ('"g0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"', NULL),
    ('"a0eebc9-99c0b-4ef8-bb6d-6bb9bd380a11"', NULL), ('"a0ee-bc99-9c0b-4ef8-bb6d-6bb9-bd38-0a11"', NULL),
    ('""', NULL), ('12345678901234567890123456789012', NULL), ('null', NULL), ('["@1"]', NULL))
    AS v(id, expected);

SELECT admits('get', '{"id": "17", "kind": "org", "name": "Acme"}', NULL, 'an entity needs a UUID too');
SELECT admits('link', '{"source_id": "x", "target_id": "@2"}', '@2', 'a bad source leaves the target');
SELECT admits('link', '{"source_id": "@1"}', '@1', 'a missing target leaves the source');
SELECT admits('link', '{"id": "@2", "kind": "edge", "source_id": "@1"}', '@1', 'a link need not be an entity');
SELECT admits('get', format('{"id": "@1", "kind": "org", "text": "%s"}', repeat('x', 2000000)), '@1',
              'a result of any size is accepted');
SELECT is(provolatile, 'i', 'ring_admissions is immutable') FROM pg_proc WHERE oid = 'ring_admissions'::regproc;

SELECT is(ring_observe('app', 'ann', 'get', expand(:'everything')::jsonb), 1::bigint, 'ring_observe counts');
SELECT is(ring_observe('app', 'ann', 'link', expand('{"source_id": "@1", "target_id": "@2"}')::jsonb),
          2::bigint, 'both ends of a link');
SELECT is(ring_observe('app', 'ann', 'search', expand(:'everything')::jsonb) + ring_observe('app', 'ann', NULL, NULL),
          0::bigint, 'and nothing else');
SELECT is(ring('ann'), expand('@2 @1=Acme'), 'the target is the most recent, and the source keeps its name');

SELECT * FROM finish();
ROLLBACK;
