-- Finding, sharing, updating and giving back instances, on one connection.
\ir ../lib/directory.sql
\ir ../lib/metric.sql
SELECT no_plan();

SELECT metric('directory', 'created') AS created, metric('directory', 'attached') AS attached,
       metric('directory', 'entries') AS entries, metric('directory', 'tickets') AS tickets,
       metric('directory', 'memory_used') AS memory \gset

-- Register or attach
SELECT is_empty($$SELECT * FROM instance_attach('doc', 'k')$$, 'attach misses an unknown key');
SELECT is_empty($$SELECT * FROM instance_lookup('doc', 'k')$$, 'so does lookup');
SELECT is(instance_count(), 0::bigint, 'and a miss creates nothing');

SELECT clock_timestamp() AS before \gset
INSERT INTO taken SELECT 'first', * FROM instance_acquire('doc', 'k', '1', 'ann');
SELECT clock_timestamp() AS after \gset
INSERT INTO taken SELECT 'second', * FROM instance_acquire('doc', 'k', '2', 'bob');
INSERT INTO taken SELECT 'third', * FROM instance_attach('doc', 'k');
SELECT is(answer('first'), '(t,pending,1,1,ann)', 'the first acquire creates');
SELECT is(answer('second'), '(f,pending,1,1,ann)', 'the second one''s state and owner are ignored');
SELECT is(answer('third'), '(f,pending,1,1,ann)', 'attach gives the same row');
SELECT is((count(DISTINCT id), count(DISTINCT ticket))::text, '(1,3)',
          'one instance, and a ticket for each call') FROM taken;
SELECT is((id, type, key, owner, attachments, hydration, state, version)::text,
          format('(%s,doc,k,ann,3,pending,1,1)', id('first')), 'lookup describes it')
FROM instance_lookup('doc', 'k');
SELECT is(shown('first'), '(k,3,pending,1,1)', 'and does not attach');
SELECT ok(created_at BETWEEN :'before' AND :'after', 'created_at is the time of the first call')
FROM instance_find(id('first'));
SELECT results_eq($$SELECT * FROM instance_find(id('first'))$$,
                  $$SELECT * FROM instance_lookup('doc', 'k')$$, 'find agrees with lookup');
SELECT is((metric('directory', 'created') - :created, metric('directory', 'attached') - :attached,
           metric('directory', 'entries') - :entries, metric('directory', 'tickets') - :tickets)::text,
          '(1,2,1,3)', 'stats tell instances from attachments');

-- State and version
SELECT is(instance_update(ticket('second'), '10'), 2::bigint, 'any holder may update');
SELECT is(instance_update(ticket('first'), '11', 1), NULL, 'an old if_version is refused');
SELECT is(instance_update(ticket('first'), '11', 3), NULL, 'so is a future one');
SELECT is(shown('first'), '(k,3,pending,10,2)', 'and neither changes anything');
SELECT is(instance_update(ticket('first'), '12', 2), 3::bigint, 'the current one is accepted');
SELECT is(instance_update(ticket('first'), 'null', NULL), 4::bigint, 'a NULL if_version is no test');
SELECT throws_ok($$SELECT instance_update(ticket('first'), NULL)$$, '22004', NULL,
                 'the new state is required');
SELECT is(shown('first'), '(k,3,pending,null,4)', 'JSON null is a state');
SELECT jsonb_object_agg(n, md5(n::text)) AS large FROM generate_series(1, 5000) AS n \gset
SELECT instance_update(ticket('first'), :'large') \gset
SELECT ok(state = :'large', 'a large state comes back whole') FROM instance_lookup('doc', 'k');
SELECT instance_update(ticket('first'), '13') \gset

-- Release
SELECT is(instance_release(ticket('second')), 'retained', 'a release leaves the other holders');
SELECT is(instance_release(ticket('second')), 'unknown', 'a second release finds nothing');
SELECT is(shown('first'), '(k,2,pending,13,6)', 'and takes nobody else''s attachment');
SELECT is(instance_release(ticket('third')), 'retained', 'one holder is enough to keep it');
SELECT is(instance_release(ticket('first')), 'destroyed', 'the last release destroys');
SELECT is((shown('first'), keys('doc'), instance_count())::text, '(,{},0)', 'and unfiles');
SELECT is(metric('directory', 'memory_used'), :memory::bigint, 'all its memory is free again');
INSERT INTO taken SELECT 'next', * FROM instance_acquire('doc', 'k');
SELECT is(answer('next'), '(t,pending,,1,)', 'the next instance inherits nothing');
SELECT cmp_ok(id('next'), '>', id('first'), 'and has a higher id');

-- Private instances
INSERT INTO taken SELECT 'private', * FROM instance_create('doc', '5', 'ann');
INSERT INTO taken SELECT 'twin', * FROM instance_create('doc', '5', 'ann');
SELECT is(answer('private'), '(t,,5,1,ann)', 'a private instance has no hydration');
SELECT is(shown('private'), '(,0,,5,1)', 'no key, and no attachments');
SELECT isnt(id('twin'), id('private'), 'and is never shared');
SELECT is(instance_update(ticket('private'), '6', 1), 2::bigint, 'it can be updated');
SELECT is(instance_count(), 3::bigint, 'private and shared instances are counted');
SELECT is(instance_release(ticket('private')), 'destroyed', 'one release destroys it');
SELECT is(ARRAY[shown('private'), shown('twin')], ARRAY[NULL, '(,0,,5,1)'], 'and no other');

-- Keys and the view
SELECT count(*) FROM generate_series(1, 300) AS n, instance_acquire('many', n::text) \gset
SELECT bag_eq($$SELECT instance_keys('many')$$, 'SELECT generate_series(1, 300)::text',
              'instance_keys lists each key once');
SELECT is(keys('doc'), '{k}', 'without other types or private instances');
SELECT is(keys('none'), '{}', 'an unknown type has no keys');
SELECT is(count(*), 302::bigint, 'the view has every instance') FROM instances;
SELECT bag_eq('SELECT id, type, key, owner, attachments, hydration, state, version, created_at FROM instances',
              'SELECT f.* FROM instances AS i, instance_find(i.id) AS f',
              'as instance_find shows it');

-- Eviction and reset
CALL share('evicted');
SELECT ok(instance_evict(id('evicted creator')), 'an instance can be evicted');
SELECT is((shown('evicted guest'), keys('doc'))::text, '(,{k})', 'it is gone, with its key');
SELECT is(array_agg(instance_release(ticket)), '{unknown,unknown}', 'and all its tickets end')
FROM taken WHERE label LIKE 'evicted %';
SELECT ok(NOT instance_evict(id('evicted creator')), 'a second eviction finds nothing');
SELECT ok(instance_evict(id('twin')), 'a private instance can be evicted too');
SELECT is(reset('Directory'), 301::bigint, 'reset says how many instances went');
SELECT is((instance_count(), instance_release(ticket('next')))::text, '(0,unknown)',
          'and ends their tickets');
SELECT is(metric('directory', 'memory_used'), :memory::bigint, 'and frees their memory');

-- Names
-- Only ICU can call two different strings equal, and a server may be built without it.
DO $$
BEGIN
    CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level1', deterministic = false);
EXCEPTION WHEN feature_not_supported THEN
    CREATE COLLATION caseless FROM "POSIX";
END $$;
CREATE TABLE names (type text COLLATE caseless, key text COLLATE caseless);
INSERT INTO names VALUES ('ab', 'c'), ('a', 'bc'), ('AB', 'c'), ('ab', 'C'), ('ab', 'c '),
    (' ab', 'c'), ('ab', U&'\00E9'), ('ab', U&'e\0301'), ('a:', 'b'), ('a', ':b'),
    (repeat('t', 1024), repeat('k', 1024)), (repeat('t', 1024), repeat('k', 1023) || 'j');
SELECT ok(bool_and(created), 'names that differ in any byte are different instances')
FROM names, instance_acquire(type, key);
SELECT bag_eq('SELECT type COLLATE "C", key COLLATE "C" FROM names',
              'SELECT l.type COLLATE "C", l.key COLLATE "C" FROM names AS n, instance_lookup(n.type, n.key) AS l',
              'and come back as given');

-- What drivers and ORMs send
INSERT INTO taken SELECT 'nulls', * FROM instance_acquire('orm', 'k', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO taken SELECT 'nulls guest', * FROM instance_attach('orm', 'k', NULL, NULL, NULL);
INSERT INTO taken SELECT 'nulls private', * FROM instance_create('orm', NULL, NULL, NULL, NULL);
SELECT is(ARRAY[shown('nulls'), shown('nulls private')], ARRAY['(k,2,pending,,1)', '(,0,,,1)'],
          'NULL for an optional argument means its default');
INSERT INTO taken SELECT 'star', (instance_acquire('orm', 'star')).*;
SELECT is(shown('star'), '(star,1,pending,,1)', '(f()).* attaches once, not once a column');

-- The limit of 1 MB
SELECT is(state, value, form || ' may be over the limit if the other form is not')
FROM (VALUES ('the text of JSON', to_jsonb(repeat(E'\n', 600000))),
             ('its binary form', to_jsonb(array_fill(0, '{100000}')))) AS v(form, value),
     instance_create('large', value, xact => true);

SELECT * FROM finish();
