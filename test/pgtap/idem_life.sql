-- Durable and memory-only keys follow the same rules.
\ir ../lib/idem.sql

CREATE TABLE replies AS
SELECT * FROM unnest(ARRAY[NULL, 'null', '0', 'false', '""', '{}', '[]', '1.10', '"é😀"',
    (SELECT jsonb_agg(md5(i::text)) FROM generate_series(1, 20000) AS i)]::jsonb[])
WITH ORDINALITY AS u(r, n);

SELECT no_plan();
\set durable true
\ir ../lib/idem-life.sql
\set durable false
\ir ../lib/idem-life.sql
SELECT * FROM finish();
