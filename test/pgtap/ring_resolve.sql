-- Which entries a reference means. The test databases have the C locale.
BEGIN;
SELECT no_plan();

CREATE FUNCTION matches(reference text, actor text DEFAULT 'ann') RETURNS text LANGUAGE sql AS $$
    SELECT string_agg(concat_ws(' ', id, confidence, status), ', ')
    FROM ring_resolve('app', actor, reference)
$$;

SELECT count(ring_admit('app', 'ann', id, name)) FROM (VALUES
    ('r1', 'Acme'), ('r2', 'Acme Holdings'), ('r3', 'r1'), ('r4', 'Globex'), ('r5', 'GLOBEX'),
    ('r6', 'Al'), ('r7', 'IBM'), ('r8', '100% wool'), ('r9', 'a_b\c'), ('nameless', NULL), ('blank', ''),
    ('r10', '東京'), ('r11', '大阪府庁'), ('r12', 'Maße')) AS v(id, name) \gset

SELECT is(matches(reference), expected, why) FROM (VALUES
    ('r1', 'r1 1 resolved', 'an id wins over a name'),
    ('nameless', 'nameless 1 resolved', 'an id needs no name'),
    ('R2', NULL, 'an id keeps its case'),
    ('namel', NULL, 'and must be whole'),
    (E' \t r2\r\n', 'r2 1 resolved', 'the reference is trimmed'),
    ('  aCME ', 'r1 0.95 resolved', 'a whole name wins over a part'),
    ('al', 'r6 0.95 resolved', 'a whole name may be short'),
    ('globex', 'r5 0.95 ambiguous, r4 0.95 ambiguous', 'equal names all come back, most recent first'),
    ('HOLD', 'r2 0.7 resolved', 'a name may contain the reference'),
    ('the ibm record', 'r7 0.7 resolved', 'a reference may contain the name'),
    ('acm', 'r2 0.7 ambiguous, r1 0.7 ambiguous', 'three characters are enough'),
    ('acme hold', 'r2 0.7 ambiguous, r1 0.7 ambiguous', 'both directions are one stage'),
    ('ac', NULL, 'two characters of a name are too few'),
    (' ac ', NULL, 'spaces around them do not count'),
    ('call al', NULL, 'a name of two characters is not looked for'),
    ('大阪', NULL, 'a reference is measured in characters'),
    ('東京タワー', NULL, 'so is a name'),
    ('大阪府', 'r11 0.7 resolved', 'three wide characters match'),
    ('ße', NULL, 'folding does not lengthen a reference'),
    ('%%%', NULL, '% is no wildcard'),
    ('ac_e', NULL, 'nor is _'),
    ('a.*e', NULL, 'nor a regular expression'),
    ('00% w', 'r8 0.7 resolved', '% matches itself'),
    ('_b\', 'r9 0.7 resolved', 'so do _ and \'),
    ('100 kg wool', NULL, '% in a name is no wildcard either'),
    ('initech', NULL, 'no match gives no row'),
    ('', NULL, 'an empty reference matches nothing, not even an empty name'),
    ('   ', NULL, 'nor does a blank one')) AS v(reference, expected, why);

SELECT is((SELECT name FROM ring_resolve('app', 'ann', 'HOLD')), 'Acme Holdings', 'the name comes back as admitted');
SELECT is(matches('acme', 'bob'), NULL, 'another actor resolves nothing from this ring');
SELECT is_empty($$SELECT * FROM ring_resolve('other', 'ann', 'acme')$$, 'nor does another namespace');
SELECT ring_admit('app', 'ann', 'r4') AS a, ring_admit('app', 'ann', 'r7', 'Lenovo') \gset
SELECT is(matches('globex'), 'r4 0.95 ambiguous, r5 0.95 ambiguous', 'a touch reorders the candidates');
SELECT is(matches('ibm'), NULL, 'a replaced name no longer matches');

CREATE TABLE scripts (script text, name text, reference text);
INSERT INTO scripts VALUES
    ('Latin', 'École Ÿ', 'éCOLE ÿ'), ('sharp s', 'Straße', 'STRASSE'), ('Turkish', 'İzmir', 'izmir'),
    ('Greek', 'ΟΔΥΣΣΕΥΣ', 'οδυσσευς'), ('Cyrillic', 'МОСКВА', 'москва'), ('Armenian', 'ԵՐԵՎԱՆ', 'երեվան'),
    ('Georgian', 'ᲗᲑᲘᲚᲘᲡᲘ', 'თბილისი'), ('Cherokee', 'ᏣᎳᎩ', 'ꮳꮃꭹ'), ('Deseret', '𐐀𐐁𐐂', '𐐨𐐩𐐪'),
    ('full-width', 'ＡＢＣ', 'ａｂｃ');
SELECT count(ring_admit('app', script, 'id', name)) FROM scripts \gset
SELECT is(ARRAY[matches(reference, script), matches('see ' || reference, script)],
          '{id 0.95 resolved,id 0.7 resolved}', script || ': case is ignored') FROM scripts;
SELECT is(matches('ecole y', 'Latin'), NULL, 'accents are not');

SELECT * FROM finish();
ROLLBACK;
