-- A key inside one transaction: its own changes, savepoints and exception blocks.
\ir ../lib/idem.sql
SELECT no_plan();

BEGIN;
SELECT ticket FROM idem_begin('own', lease => '1ms', ttl => '1ms') \gset
SELECT pg_sleep(0.003) \gset
SELECT is(outcome, 'busy', 'a transaction never waits on itself, nor outlasts its own lease')
FROM idem_begin('own', retry => true, wait => '1h');
SELECT is(reset('idempotency'), 0::bigint, 'reset skips the key');
SELECT idem_complete(:'ticket', '1'), pg_sleep(0.003) \gset
SELECT is(again('own'), 'replay 1 #1', 'its own answer replays, and does not expire');
SELECT is(state, 'done', 'idem_keys shows that too') FROM idem_keys WHERE key = 'own';
SELECT cannot_answer(:'ticket', 'a ticket with an uncommitted answer');
COMMIT;

-- Each kind of change, undone by a transaction and by a subtransaction.
SELECT ticket FROM idem_begin('undo') \gset
SELECT l::text AS before FROM idem_lookup('undo') AS l \gset
BEGIN;
SELECT renew(:'ticket', '9h'), idem_complete(:'ticket', '1'), idem_forget('undo') \gset
ROLLBACK;
SELECT is(l::text, :'before', 'a rollback leaves the key as it was') FROM idem_lookup('undo') AS l;
SELECT is(undone(format('SELECT ' || call, :'ticket')) || (SELECT idem_lookup('undo')::text),
          'true' || :'before', 'an exception block undoes ' || call)
FROM unnest(ARRAY['idem_complete(%L)', 'idem_fail(%L, ''x'')', 'idem_release(%L)',
                  'renew(%L, ''9h'')', 'idem_hold(%L)', 'idem_forget(''undo'')']) AS call;
SELECT ok(idem_complete(:'ticket', '2'), 'the ticket still works');

BEGIN;
SELECT ticket FROM idem_begin('nested') \gset
SAVEPOINT outer_one;
SELECT renew(:'ticket', '9h') \gset
SAVEPOINT inner_one;
SELECT idem_complete(:'ticket', '"undone"') \gset
RELEASE inner_one;
ROLLBACK TO outer_one;
SELECT is(again('nested'), 'busy #1', 'a released savepoint is undone with its parent');
SAVEPOINT inner_one;
SELECT idem_complete(:'ticket', '"kept"') \gset
COMMIT;

BEGIN;
SELECT undone($$SELECT ticket FROM idem_begin('block')$$) AS ticket \gset
SELECT matches(again('block'), '^abandoned', 'an exception block abandons what it began');
SELECT is(undone($$SELECT again('block', retry => true)$$), 'new #2', 'retry takes it over');
SELECT cannot_answer(:'ticket', 'a ticket whose successor rolled back');
SELECT idem_complete(ticket, '"third"') FROM idem_begin('block', retry => true) \gset
COMMIT;

BEGIN;
SELECT idem_release(ticket) FROM idem_begin('reused', 'one') \gset
SELECT is(undone($$SELECT again('reused', 'two')$$), 'new #1', 'its own release frees a key');
SELECT matches(again('reused', 'two'), '^abandoned', 'and the attempt after that is remembered');
SELECT idem_release(ticket) FROM idem_begin('nothing') \gset
COMMIT;
SELECT matches(again('reused', 'two'), '^abandoned', 'after the commit too');

BEGIN;
SELECT idem_complete(ticket, '1') FROM idem_begin('answered') \gset
SELECT ticket FROM idem_begin('reserved') \gset
SAVEPOINT s;
SELECT idem_forget('answered'), again('answered') \gset
SELECT idem_release(:'ticket'), again('reserved') \gset
ROLLBACK TO s;
SELECT ok(idem_complete(:'ticket'), 'an undone release and begin leave the earlier ticket good');
COMMIT;
SELECT is(again('answered', retry => true), 'replay 1 #1',
          'an undone forget and begin leave the earlier answer');

SELECT idem_complete(ticket, '"first"') FROM idem_begin('replaced') \gset
BEGIN;
SELECT idem_forget('replaced') \gset
SELECT idem_complete(ticket, '"second"') FROM idem_begin('replaced') \gset
ROLLBACK;
SELECT is(again('replaced'), 'replay "first" #1', 'an undone forget keeps the first answer');
BEGIN;
SELECT idem_forget('replaced') \gset
SELECT idem_complete(ticket, '"second"') FROM idem_begin('replaced', durable => false) \gset
COMMIT;

SELECT reset('idempotency') \gset
SELECT is(again('nested'), 'replay "kept" #1', 'the receipt has the answer that was kept');
SELECT is(again('block'), 'replay "third" #3', 'and counts attempts that rolled back');
SELECT is(state_of('nothing'), 'unknown', 'begin and release leave nothing');
SELECT is(state_of('replaced'), 'unknown', 'a forgotten receipt does not come back');

SELECT ticket FROM idem_begin('read only') \gset
SELECT throws_ok('SET LOCAL transaction_read_only = on; SELECT ' || call, '25006', NULL,
                 'a read-only transaction refuses ' || left(call, 14))
FROM unnest(ARRAY[$$idem_begin('ro')$$, format('idem_complete(%L)', :'ticket'),
                  format('renew(%L, ''1h'')', :'ticket'), $$idem_forget('nested')$$]) AS call;
BEGIN READ ONLY;
SELECT idem_complete(ticket, '1') FROM idem_begin('ro', durable => false) \gset
COMMIT;
SELECT is(again('ro'), 'replay 1 #1', 'but may use a key that is not durable');

SELECT * FROM finish();
