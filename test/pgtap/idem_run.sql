-- idem_run: exactly once, by name, with the caller's rights.
\ir ../lib/idem.sql

CREATE TABLE orders (item jsonb);
CREATE FUNCTION place(args jsonb) RETURNS jsonb LANGUAGE sql AS $$
    INSERT INTO public.orders VALUES (args) RETURNING item
$$;
CREATE FUNCTION flaky(args jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    PERFORM place(args);
    CASE current_setting('test.mode')
        WHEN 'raise' THEN RAISE SQLSTATE 'TEST0';
        WHEN 'oversized' THEN RETURN to_jsonb(oversized());
        ELSE RETURN NULL;
    END CASE;
END $$;
CREATE FUNCTION recurse(jsonb) RETURNS jsonb LANGUAGE sql AS $$
    SELECT to_jsonb(outcome) FROM idem_run('recurse', 'recurse', wait => '1h')
$$;
CREATE FUNCTION whoami(jsonb) RETURNS jsonb LANGUAGE sql AS $$
    SELECT to_jsonb(current_user || ' ' || current_setting('search_path'))
$$;
CREATE FUNCTION secret(jsonb) RETURNS jsonb LANGUAGE sql RETURN '"secret"'::jsonb;
REVOKE ALL ON FUNCTION secret FROM PUBLIC;
CREATE SCHEMA "Other";
CREATE FUNCTION "Other".place(jsonb) RETURNS jsonb LANGUAGE sql RETURN '"other"'::jsonb;
CREATE FUNCTION "odd; name"(jsonb) RETURNS jsonb LANGUAGE sql RETURN '"odd"'::jsonb;
CREATE FUNCTION takes_text(text) RETURNS jsonb LANGUAGE sql RETURN '1'::jsonb;
CREATE FUNCTION gives_text(jsonb) RETURNS text LANGUAGE sql RETURN '1';
CREATE FUNCTION gives_set(jsonb) RETURNS SETOF jsonb LANGUAGE sql RETURN '1'::jsonb;
CREATE PROCEDURE a_procedure(INOUT jsonb) LANGUAGE sql AS 'SELECT $1';
CREATE AGGREGATE an_aggregate(jsonb) (sfunc = jsonb_concat, stype = jsonb);

CREATE FUNCTION run(key text, handler text, args jsonb DEFAULT NULL) RETURNS text
LANGUAGE sql AS $$
    SELECT concat_ws(' ', outcome, reply, error) FROM morphreg.idem_run(key, handler, args)
$$;

SELECT no_plan();

SELECT is(run('a', 'place', '{"x": 1, "y": 2}'), 'new {"x": 1, "y": 2}', 'the first call runs');
SELECT reset('idempotency') \gset
SELECT is(run('a', 'PUBLIC.Place', '{"y":2,"x":1}'), 'replay {"x": 1, "y": 2}',
          'a repeat replays the receipt, however the name and the JSON are spelt');
SELECT is(run('a', 'place', '{"x": 2}'), 'mismatch', 'other args are a mismatch');
SELECT is(run('a', 'whoami', '{"x": 1, "y": 2}'), 'mismatch', 'so is another handler');
SELECT is(again('a'), 'mismatch', 'and idem_begin');
SELECT is(count(*), 1::bigint, 'the handler ran once') FROM orders;
SELECT is(run('default', 'place'), 'new {}', 'NULL args are the empty object');
SELECT (idem_run('star', 'place', '"star"', 'ns', '5h')).* \gset
SELECT is(:'outcome' || count(*), 'new1', '(f()).* runs once') FROM orders WHERE item = '"star"';
SELECT ok(expires_at - reserved_at >= '5h', 'namespace and ttl apply') FROM idem_lookup('star', 'ns');
SELECT is(run('recurse', 'recurse'), 'new "busy"', 'a handler that repeats its own key is busy');

TRUNCATE orders;
SET test.mode = 'raise';
SELECT throws_ok($$SELECT run('b', 'flaky')$$, 'TEST0', NULL, 'a handler''s error propagates');
SET test.mode = 'oversized';
SELECT throws_ok($$SELECT run('b', 'flaky')$$, '54000', NULL, 'an oversized reply is refused');
SELECT is_empty('TABLE orders', 'both roll the work back');
SET test.mode = 'null';
SELECT is(run('b', 'flaky'), 'new', 'the next call runs it again');
SELECT is(run('b', 'flaky'), 'replay', 'and a NULL reply is an answer');
SELECT is((attempt, (SELECT count(*) FROM orders))::text, '(3,1)', 'three attempts, one order')
FROM idem_lookup('b');

-- Equal JSON
CREATE FUNCTION echo(args jsonb) RETURNS jsonb LANGUAGE sql RETURN args;
CREATE FUNCTION echoed(key text, args jsonb) RETURNS text LANGUAGE sql
RETURN (SELECT concat_ws(' ', outcome, reply) FROM idem_run(key, 'echo', args));

SELECT is(ARRAY[echoed(one, one::jsonb), echoed(one, other::jsonb)],
          ARRAY['new ' || one::jsonb::text,
                CASE WHEN one::jsonb = other::jsonb THEN 'replay ' || one::jsonb::text ELSE 'mismatch' END],
          format('%s and %s are compared as jsonb compares them', one, other))
FROM (VALUES ('{"amount": 10.0}', '{"amount": 10}'), ('{"amount": 10}', '{"amount": 1.000e1}'),
             ('1.50', '1.5'), ('2.0', '[2]'), ('[[0.0], {"a": [-0.10]}]', '[[-0], {"a": [-1e-1]}]'),
             ('{"a": 1.0, "b": {}}', '{"b": {}, "a": 2, "a": 1}'), ('100', '1e2'), ('10.0', '1'),
             ('"1.0"', '"1"'), ('{"1.0": []}', '{"1": []}'), ('[1.0, 2]', '[2, 1]'),
             ('0.1', '0.10000000000000000000001')) AS v(one, other);

-- Version 0.1.0 hashed the numbers as they were written.
SELECT count(idem_complete(ticket, '"old"'))
FROM unnest('{10.0, 10}'::text[]) AS n,
     idem_begin('old ' || n, format('6:public.echo({"amount": %s})', n)) \gset
SELECT is(echoed('old 10.0', '{"amount": 10.0}'), 'replay "old"', 'its receipts still match');
SELECT is(echoed('old 10', '{"amount": 10.00}'), 'replay "old"', 'equal JSON too, if they had no trailing zeros');
SELECT is(echoed('old 10.0', '{"amount": 10}'), 'mismatch', 'but not otherwise');

-- Names
SELECT is(run('c', '"odd; name"'), 'new "odd"', 'a quoted name resolves');
SET search_path = "Other", public, morphreg;
SELECT is(run('d', 'place'), 'new "other"', 'the caller''s search_path picks the handler');
RESET search_path;
SELECT is(run('d', 'place'), 'mismatch', 'the same name in another schema is another handler');
DROP FUNCTION "Other".place;
CREATE FUNCTION "Other".place(jsonb) RETURNS jsonb LANGUAGE sql RETURN '"redeployed"'::jsonb;
SELECT is(run('d', '"Other".place'), 'replay "other"', 'a re-created handler is the same one');

SELECT throws_ok(format('SELECT run(''bad'', %L)', handler), code::char(5), NULL,
                 handler || ' is refused')
FROM (VALUES ('missing', '42883'), ('takes_text', '42883'), ('place(null);--', '42883'),
             ('gives_text', '42809'), ('gives_set', '42809'), ('a_procedure', '42883'),
             ('an_aggregate', '42809'), ('"unclosed', '42602'),
             ('place(null); DROP TABLE orders', '42602')) AS v(handler, code);
SELECT is(state_of('bad'), 'unknown', 'a bad handler reserves nothing');

-- Rights
SELECT run('secret', 'secret') \gset
CREATE ROLE idem_caller;
SELECT grant_access('idem_caller') \gset
SET ROLE idem_caller;
SELECT is(run('e', 'whoami'), 'new "idem_caller public, morphreg"',
          'the handler has the caller''s role and search_path');
SELECT throws_ok($$SELECT run('f', 'place')$$, '42501', 'permission denied for table orders',
                 'and no more than the caller''s rights');
SELECT throws_ok($$SELECT run('g', 'secret')$$, '42501', NULL, 'it needs EXECUTE');
SELECT throws_ok($$SELECT run('secret', 'secret')$$, '42501', NULL, 'even to replay');
SELECT throws_ok($$SELECT run('g', '"Other".place')$$, '42501', NULL, 'and USAGE on the schema');
RESET ROLE;
DROP OWNED BY idem_caller;
DROP ROLE idem_caller;

SELECT * FROM finish();
