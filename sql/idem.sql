-- A walk through idempotency keys, with the errors that a user reads.
SET search_path = public, morphreg;
\pset null '(null)'
CREATE TABLE idem_orders (item text);

-- The answer commits with the work.
BEGIN;
SELECT ticket FROM idem_begin('order-1', fingerprint => 'a book', retry => true) \gset
INSERT INTO idem_orders VALUES ('a book');
SELECT idem_complete(:'ticket', '{"order": 1}');
COMMIT;
SELECT * FROM idem_begin('order-1', fingerprint => 'a book');
SELECT * FROM idem_begin('order-1', fingerprint => 'a lamp');
SELECT idem_complete(:'ticket', '{"order": 2}');

-- A rollback abandons the key, and only retry takes it over.
BEGIN;
SELECT outcome FROM idem_begin('order-2', kind => 'order');
ROLLBACK;
SELECT * FROM idem_begin('order-2');
SELECT ticket FROM idem_begin('order-2', retry => true) \gset
SELECT * FROM idem_begin('order-2', retry => true);
SELECT idem_complete(:'ticket', to_jsonb(repeat('x', 2000000)));
SELECT idem_fail(:'ticket', 'out of stock');
SELECT state, kind, reply, error, attempt FROM idem_lookup('order-2');

-- All of it in one statement.
CREATE FUNCTION idem_place(args jsonb) RETURNS jsonb LANGUAGE sql AS $$
    INSERT INTO idem_orders VALUES (args->>'item') RETURNING to_jsonb(item)
$$;
SELECT * FROM idem_run('order-3', 'idem_place', '{"item": "a pen"}');
SELECT * FROM idem_run('order-3', 'idem_place', '{"item": "a pen"}');
SELECT * FROM idem_run('order-4', 'idem_misspelt');
TABLE idem_orders;

-- A JSON command, and its repeats.
SELECT ticket FROM idem_intercept('{"kind": "pay", "idempotencyKey": "pay-1", "reqId": 1}') \gset
SELECT emit FROM idem_intercept('{"kind": "pay", "idempotencyKey": "pay-1", "reqId": 2}');
SELECT idem_observe(:'ticket', '{"kind": "paid", "reqId": 1}');
SELECT idem_finish(:'ticket');
SELECT emit FROM idem_intercept('{"kind": "pay", "idempotencyKey": "pay-1", "reqId": 3}');
SELECT emit FROM idem_intercept('{"kind": "pay", "idempotencyKey": "pay-1", "code": 4}');
SELECT emit FROM idem_intercept('{"kind": "pay", "idempotencyKey": 5}');

SELECT key, state, attempt, idem_forget(key) FROM idem_receipts ORDER BY key;
DROP FUNCTION idem_place;
DROP TABLE idem_orders;
