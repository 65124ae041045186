-- Chains with a dot in their name, and the published vectors.
BEGIN;
\ir ../lib/chain.sql
\set vectors `cat test/lib/chain-vectors.json`
SELECT no_plan();

SELECT is(advisory_key(chain, agent_id, thread_id), key, 'the lock key ' || key)
FROM jsonb_array_elements((:'vectors'::jsonb -> 'advisory_keys') || (:'vectors'::jsonb -> 'named_advisory_keys')) AS v,
     jsonb_to_record(v) AS r (chain text, agent_id text, thread_id text),
     CAST(v ->> 'advisory_key' AS bigint) AS key;

INSERT INTO chain_records
SELECT chain, agent_id, thread_key, seq, thread_id, content, created_at,
       decode(prev_hash, 'hex'), decode(hash, 'hex')
FROM jsonb_to_recordset(:'vectors'::jsonb -> 'chain') AS r (chain text, agent_id text,
    thread_key text, seq bigint, thread_id text, content text, created_at timestamptz,
    prev_hash text, hash text);
SELECT is(verdict('agent-a'), '(t,3,3,,)', 'the published chain verifies');

CREATE TABLE tree AS SELECT * FROM jsonb_to_recordset(:'vectors'::jsonb -> 'tree_of_that_chain')
    AS v (size bigint, root text, seq bigint, old_size bigint, path text[]);
SELECT is((SELECT root FROM chain_root('event', 'agent-a', size => t.size)), root, 'its root at ' || size)
FROM tree AS t WHERE root IS NOT NULL;
SELECT is((SELECT path FROM chain_proof('event', 'agent-a', seq, size => t.size)), path, 'its inclusion proof')
FROM tree AS t WHERE seq IS NOT NULL;
SELECT is((SELECT path FROM chain_consistency('event', 'agent-a', old_size, size => t.size)), path,
          'its consistency proof')
FROM tree AS t WHERE old_size IS NOT NULL;

SELECT is(array_agg(seq), '{1, 2, 1, 1, 1, 1, 1}', 'a name, its case, its agent and its thread pick the chain')
FROM (VALUES ('billing.invoices', 'a', NULL), ('billing.invoices', 'a', NULL),
             ('Billing.invoices', 'a', NULL), ('billing.invoices', 'b', NULL),
             ('billing.invoices', 'a', 't'), ('billing.invoices', 'a', '-'), ('.', 'a', NULL))
         AS v (name, agent, thread),
     chain_append(name, agent, 'x', thread);
SELECT is(bool_and(hash = expected_hash(r)), true, 'the hash has the same format') FROM chain_records AS r;
SELECT is(chain_verify('billing.invoices', 'a', 't')::text, '(t,1,1,,)', 'a named chain verifies');
SELECT is(chain_name('Billing.É') || thread_key('a.b', 't'), 'Billing.Ét:t', 'it is stored as it is given');
SELECT is(chain_lock('billing.invoices', 'a'), advisory_key('billing.invoices', 'a'), 'and has its lock');

SELECT throws_ok(format($$SELECT chain_append(%L, '-', 'x')$$, name), code, NULL, left(name, 20) || ' is refused')
FROM (VALUES ('billing', '22023'), ('morphreg.log', '42501'), ('morphreg.other', '42501'),
             ('table:public.t', '42501'), ('table:t', '42501'), (repeat('a.', 513), '54000')) AS v (name, code);
SELECT lives_ok($$SELECT chain_append('Morphreg.log', '-', 'x'), chain_append('tables:a.b', '-', 'x')$$,
                'names that only look reserved are not');

SELECT * FROM finish();
ROLLBACK;
