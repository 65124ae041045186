-- What chain_verify says after each kind of tampering.
BEGIN;
\ir ../lib/chain.sql
SELECT no_plan();

SELECT is(verdict('a'), '(t,0,0,,)', 'an empty chain is valid');
SELECT append_many('a', 5) \gset
SELECT hash AS head FROM chain_head('event', 'a') \gset
SELECT encode(hash, 'hex') AS third FROM chain_records WHERE seq = 3 \gset
SELECT is(verdict('a'), '(t,5,5,,)', 'an untouched chain is valid');

ALTER TABLE chain_records DISABLE TRIGGER append_only,
    ALTER content DROP NOT NULL, ALTER created_at DROP NOT NULL,
    ALTER prev_hash DROP NOT NULL, ALTER hash DROP NOT NULL;

CREATE FUNCTION edit(seq bigint, assignment text) RETURNS text LANGUAGE sql AS $$
    SELECT format('UPDATE chain_records r SET %s WHERE seq = %s;', assignment, seq)
$$;

SELECT is(after(edit(3, assignment)), expected, assignment)
FROM (VALUES ($$content = 'edited'$$, '(f,5,2,3,hash_mismatch)'),
             ('content = NULL', '(f,5,2,3,hash_mismatch)'),
             ($$thread_id = ''$$, '(f,5,2,3,hash_mismatch)'),
             ($$created_at = created_at + '1 us'$$, '(f,5,2,3,hash_mismatch)'),
             ($$created_at = 'infinity'$$, '(f,5,2,3,hash_mismatch)'),
             ('created_at = NULL', '(f,5,2,3,hash_mismatch)'),
             ($$hash = sha256('')$$, '(f,5,2,3,hash_mismatch)'),
             ('hash = substr(hash, 1, 31)', '(f,5,2,3,hash_mismatch)'),
             ($$hash = hash || '\x00'$$, '(f,5,2,3,hash_mismatch)'),
             ('hash = NULL', '(f,5,2,3,hash_mismatch)'),
             ($$prev_hash = sha256('')$$, '(f,5,2,3,link_mismatch)'),
             ($$prev_hash = ''$$, '(f,5,2,3,link_mismatch)'),
             ('prev_hash = NULL', '(f,5,2,3,link_mismatch)'),
             ($$chain = 'memory'$$, '(f,4,2,3,missing)'),
             ($$agent_id = 'b'$$, '(f,4,2,3,missing)'),
             ($$thread_key = 't:x'$$, '(f,4,2,3,missing)'),
             ('seq = 9223372036854775807', '(f,5,2,3,missing)'),
             ('seq = 0', '(f,5,0,0,link_mismatch)'),
             ('seq = -9223372036854775808', '(f,5,0,-9223372036854775808,link_mismatch)'))
     AS v(assignment, expected);

SELECT is(after('DELETE FROM chain_records WHERE seq = 1'), '(f,4,0,1,missing)',
          'a removed first record is missed');
SELECT is(after('DELETE FROM chain_records WHERE seq = 1', 'SELECT seq FROM chain_heads'), '5',
          'and does not hide the chain from chain_heads');
SELECT is(after(edit(2, $$content = ''$$) || edit(4, $$content = ''$$)),
          '(f,5,1,2,hash_mismatch)', 'the first of two faults is named');
SELECT is(after(edit(3, $$content = ''$$) || edit(3, 'hash = expected_hash(r)')),
          '(f,5,3,4,link_mismatch)', 'a rehashed record breaks the link after it');
SELECT is(after(edit(2, 'seq = 9') || edit(3, 'seq = 2') || edit(9, 'seq = 3')),
          '(f,5,1,2,link_mismatch)', 'records cannot swap places');
SELECT is(after($$UPDATE chain_records SET agent_id = 'b'$$, $$SELECT verdict('b')$$),
          '(f,5,0,1,hash_mismatch)', 'a chain cannot be given to another agent');
SELECT is(after($$SELECT chain_append('memory', 'a', 'x', 'old');
                  UPDATE chain_records SET thread_key = 't:new' WHERE chain = 'memory'$$,
                $$SELECT chain_verify('memory', 'a', 'new')::text$$),
          '(f,1,0,1,hash_mismatch)', 'nor to another thread, though thread_key is not hashed');

-- Checkpoints
SELECT is(verdict('a', 5, :'head'), '(t,5,5,,)', 'the head is a checkpoint');
SELECT is(verdict('a', 3, upper(:'third')), '(t,5,5,,)', 'so is an older one, in any case');
SELECT is(verdict('a', 3, :'head'), '(f,5,2,3,checkpoint_mismatch)',
          'the hash must be at its own seq');
SELECT is(verdict('nobody', 5, :'head'), '(f,0,0,5,checkpoint_mismatch)',
          'a chain that has vanished fails its checkpoint');
SELECT is(after(change, format($$SELECT verdict('a') || verdict('a', 5, %L)$$, :'head')),
          expected, name || ' is caught only by a checkpoint')
FROM (VALUES ('a cut-off tail', 'DELETE FROM chain_records WHERE seq > 3',
              '(t,3,3,,)(f,3,3,5,checkpoint_mismatch)'),
             ('a rewritten chain', $$TRUNCATE chain_records; SELECT append_many('a', 6)$$,
              '(t,6,6,,)(f,6,4,5,checkpoint_mismatch)')) AS v(name, change, expected);

-- Appending to a damaged chain
SELECT is(after(change, $$SELECT append_many('a', 1)$$), expected, name)
FROM (VALUES ('an append does not fill a gap', 'DELETE FROM chain_records WHERE seq = 4', '6'),
             ('nor one behind a long rollback',
              $$SELECT append_many('a', 200); DELETE FROM chain_records WHERE seq % 40 > 9;
                SELECT append_and_roll_back('a', 300)$$, '206'),
             ('nor link to its own removed record',
              $$SELECT append_many('a', 1); DELETE FROM chain_records WHERE seq = 6$$, '6'),
             ('nor link to a short hash', edit(5, $$hash = '\x00'$$), 'XX001'),
             ('nor to a NULL one', edit(5, 'hash = NULL'), 'XX001'),
             ('nor overflow seq', edit(5, 'seq = 9223372036854775807'), 'XX001'),
             ('nor write to an altered table', 'ALTER TABLE chain_records ADD x int', '55000'))
     AS v(name, change, expected);

SELECT * FROM finish();
ROLLBACK;
