-- Settling, poisoning, unfiling and promotion, on one connection.
\ir ../lib/directory.sql
\ir ../lib/metric.sql
SELECT no_plan();

-- Success
CALL share('good');
SELECT ok(instance_settle(ticket('good guest'), true, '7'), 'any holder may settle');
SELECT is(shown('good creator'), '(good,2,healthy,7,2)', 'the success brings its state');
SELECT ok(NOT instance_settle(ticket('good creator'), true, '8'), 'a second success is refused');
SELECT ok(NOT instance_settle(ticket('good creator'), false), 'so is a late failure');
SELECT instance_release(ticket('good creator')) \gset
SELECT is(shown('good guest'), '(good,1,healthy,7,2)', 'a healthy instance outlives its creator');

INSERT INTO taken SELECT 'same', * FROM instance_acquire('doc', 'same', '1');
SELECT instance_settle(ticket('same'), true) \gset
SELECT is(shown('same'), '(same,1,healthy,1,1)', 'a success with no state keeps state and version');

-- A success that awaits its commit
CALL share('own');
BEGIN;
SELECT instance_settle(ticket('own creator'), true, '7') \gset
SELECT is(shown('own creator'), '(own,2,healthy,7,2)', 'a transaction sees its own success');
INSERT INTO taken SELECT 'own again', * FROM instance_acquire('doc', 'own', wait => '1 day');
SELECT is(answer('own again'), '(f,healthy,7,2,)', 'and does not wait for itself');
SELECT ok(NOT instance_settle(ticket('own guest'), false), 'the instance is settled already');
SELECT instance_release(ticket('own creator')) \gset
COMMIT;
SELECT is(shown('own guest'), '(own,2,healthy,7,2)', 'the creator may leave before the commit');

CALL share('newer');
BEGIN;
SELECT instance_settle(ticket('newer creator'), true, '7') \gset
SELECT is(instance_update(ticket('newer creator'), '8', 2), 3::bigint,
          'an update builds on the transaction''s own success');
COMMIT;
SELECT is(shown('newer creator'), '(newer,2,healthy,8,3)', 'and the commit does not undo it');

BEGIN;
INSERT INTO taken SELECT 'brief', * FROM instance_acquire('doc', 'brief', xact => true);
INSERT INTO taken SELECT 'brief guest', * FROM instance_attach('doc', 'brief');
SELECT instance_settle(ticket('brief'), true, '7') \gset
COMMIT;
SELECT is(shown('brief guest'), '(brief,1,healthy,7,2)', 'a success commits before xact tickets end');

BEGIN;
INSERT INTO taken SELECT 'gone', * FROM instance_acquire('doc', 'gone');
SELECT instance_settle(ticket('gone'), true, '7'), instance_release(ticket('gone')) \gset
INSERT INTO taken SELECT 'gone next', * FROM instance_acquire('doc', 'gone');
COMMIT;
SELECT is(shown('gone next'), '(gone,1,pending,,1)', 'a destroyed instance''s success settles no other');

-- Failure
SELECT metric('directory', 'poisoned') AS poisoned \gset
CALL share('bad');
SELECT ok(instance_settle(ticket('bad guest'), false, '9'), 'any holder may report a failure');
SELECT is(shown('bad creator'), '(bad,2,poisoned,,1)', 'it poisons, and brings no state');
SELECT ok(NOT instance_settle(ticket('bad creator'), true), 'for good');
SELECT is(metric('directory', 'poisoned') - :poisoned, 1::bigint, 'stats count it');
SELECT is_empty($$SELECT * FROM instance_lookup('doc', 'bad')$$, 'lookup misses a poisoned instance');
SELECT ok('bad' = ANY (keys('doc')), 'whose key is still listed');
INSERT INTO taken SELECT 'successor', * FROM instance_acquire('doc', 'bad', '2', 'bob');
SELECT is(answer('successor'), '(t,pending,2,1,bob)', 'the next acquire creates another');
SELECT is(shown('bad creator'), '(,2,poisoned,,1)', 'the old one lives on without a key');
SELECT ok(NOT instance_unfile(ticket('bad guest')), 'and cannot be unfiled again');
SELECT is(ARRAY[instance_release(ticket('bad creator')), instance_release(ticket('bad guest'))],
          '{retained,destroyed}', 'until its holders have left');
SELECT is((SELECT id FROM instance_lookup('doc', 'bad')), id('successor'),
          'which leaves the successor filed');

CALL share('left');
SELECT is(instance_release(ticket('left creator')), 'retained', 'a creator leaves without settling');
SELECT is(shown('left guest'), '(left,1,poisoned,,1)', 'that poisons the instance');
SELECT is_empty($$SELECT * FROM instance_attach('doc', 'left')$$, 'attach misses it');
SELECT is(shown('left guest'), '(,1,poisoned,,1)', 'and unfiles it');
SELECT ok('left' <> ALL (keys('doc')), 'so its key is no longer listed');

-- Unfiling
CALL share('lost');
SELECT instance_settle(ticket('lost creator'), true) \gset
SELECT ok(instance_unfile(ticket('lost guest')), 'any holder may unfile');
SELECT is(shown('lost guest'), '(,2,healthy,,1)', 'the instance stays healthy, with no key');
INSERT INTO taken SELECT 'found', * FROM instance_acquire('doc', 'lost');
SELECT instance_release(ticket('lost creator')) AS one, instance_release(ticket('lost guest')) \gset
SELECT is(shown('found'), '(lost,1,pending,,1)', 'and its end leaves the successor alone');
SELECT ok(instance_unfile(ticket('found')), 'a pending instance can be unfiled');

CALL share('hosted', host => true);
SELECT instance_settle(ticket('hosted creator'), true) \gset
INSERT INTO taken SELECT 'claimant', * FROM instance_acquire('doc', 'hosted', host => true);
SELECT instance_release(ticket('claimant')) \gset
SELECT is(shown('hosted guest'), '(hosted,2,healthy,,1)', 'only a creator can be the host');
INSERT INTO taken SELECT 'hosted next', * FROM instance_attach('doc', 'hosted');
SELECT instance_release(ticket('hosted creator')) \gset
SELECT is(shown('hosted guest'), '(,2,healthy,,1)', 'the instance is unfiled when its host leaves');

CALL share('rehosted', host => true);
SELECT instance_settle(ticket('rehosted creator'), true), instance_unfile(ticket('rehosted guest')) \gset
INSERT INTO taken SELECT 'new host', * FROM instance_acquire('doc', 'rehosted', host => true);
SELECT instance_release(ticket('rehosted creator')) \gset
SELECT is(shown('new host'), '(rehosted,1,pending,,1)', 'a replaced host does not unfile its successor');

-- Promotion
INSERT INTO taken SELECT 'draft', * FROM instance_create('doc', '1', 'ann');
SELECT instance_update(ticket('draft'), '2') \gset
SELECT created_at FROM instance_find(id('draft')) \gset
SELECT ok(NOT instance_settle(ticket('draft'), true, '3') AND NOT instance_settle(ticket('draft'), false),
          'a private instance cannot be settled');
SELECT ok(NOT instance_unfile(ticket('draft')), 'or unfiled');
CALL share('spoilt');
SELECT instance_settle(ticket('spoilt guest'), false) \gset
SELECT ok(NOT instance_promote(ticket('draft'), key), format('a %s instance keeps its key', holder))
FROM (VALUES ('good', 'healthy'), ('bad', 'pending'), ('spoilt', 'poisoned')) AS v(key, holder);
SELECT is(shown('draft'), '(,0,,2,2)', 'none of which changed the private one');

SELECT ok(instance_promote(ticket('draft'), 'final'), 'promotion takes a free key');
SELECT is((id, owner, created_at)::text, (id('draft'), 'ann', :'created_at'::timestamptz)::text,
          'for the same instance') FROM instance_lookup('doc', 'final');
SELECT is(shown('draft'), '(final,1,,2,2)', 'which now has one attachment, and no hydration');
SELECT ok('final' = ANY (keys('doc')), 'its key is listed');
INSERT INTO taken SELECT 'reader', * FROM instance_acquire('doc', 'final', wait => '1 day');
SELECT is(answer('reader'), '(f,,2,2,ann)', 'others attach to it without waiting');
SELECT ok(NOT instance_settle(ticket('draft'), false) AND NOT instance_settle(ticket('reader'), true),
          'it cannot be settled');
SELECT ok(NOT instance_promote(ticket('draft'), 'other'), 'or promoted again');
SELECT is(instance_release(ticket('draft')), 'retained', 'its first ticket still works');
SELECT is(shown('reader'), '(final,1,,2,2)', 'and that ticket''s end does not poison it');

SELECT instance_unfile(ticket('reader')) \gset
SELECT ok(NOT instance_promote(ticket(label), 'other'), format('%s cannot take a new key', what))
FROM (VALUES ('good guest', 'a shared instance'), ('hosted guest', 'an unfiled instance'),
             ('left guest', 'a poisoned instance'), ('reader', 'an unfiled, promoted instance'))
     AS v(label, what);
SELECT ok(NOT instance_promote(ticket('reader'), 'final'), 'nor can it have its old key back');
SELECT ok(NOT keys('doc') && '{other,final}', 'a refused promotion files nothing');

INSERT INTO taken SELECT 'note', * FROM instance_create('note');
SELECT ok(instance_promote(ticket('note'), 'good'), 'a key is taken only within its type');

SELECT * FROM finish();
