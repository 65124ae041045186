-- The life of a shared document. Ids and tickets vary, so they go into variables.
SET search_path = morphreg;
\pset null '(null)'
CREATE TEMP VIEW docs AS
SELECT key, owner, attachments, hydration, state, version FROM instances ORDER BY id;

-- Ann is first, and must build it. Bob gets the same instance.
SELECT ticket AS ann, id AS first FROM instance_acquire('doc', 'plan', owner => 'ann') \gset
SELECT ticket AS bob FROM instance_acquire('doc', 'plan', owner => 'bob') \gset
TABLE docs;

-- Her build fails. Nobody else is given the broken instance: Cat starts a new one.
SELECT instance_settle(:'ann', false);
SELECT count(*) FROM instance_lookup('doc', 'plan');
SELECT ticket AS cat, id AS second FROM instance_acquire('doc', 'plan', owner => 'cat') \gset
SELECT instance_settle(:'cat', true, '{"worker": "w2"}'), :second > :first AS has_higher_id;
TABLE docs;

-- The broken one goes with its last holder.
SELECT instance_release(:'ann'), instance_release(:'bob'), instance_release(:'bob');
TABLE docs;

-- Compare and swap.
SELECT instance_update(:'cat', '{"worker": "w3"}', if_version => 2) AS current,
       instance_update(:'cat', '{"worker": "w4"}', if_version => 2) AS stale;

-- A draft is private until it has a key.
SELECT ticket AS draft FROM instance_create('doc', '{"title": "Budget"}', 'dan') \gset
TABLE docs;
SELECT instance_promote(:'draft', 'plan') AS taken, instance_promote(:'draft', 'budget') AS free;
SELECT * FROM instance_keys('doc') ORDER BY 1;
TABLE docs;

-- What a user reads in an error.
SELECT instance_update(:'ann', '{}');
SELECT guard(:'ann');
SELECT instance_acquire('doc', NULL);
SELECT instance_acquire('doc', '');
SELECT instance_acquire('doc', repeat('k', 1025));
SELECT instance_acquire('doc', 'plan', wait => '-1s');
SELECT instance_acquire('doc', 'plan', lease => '30s', xact => true);
SELECT renew(:'cat', '0');

SELECT instance_release(:'cat'), instance_release(:'draft'), instance_count();
