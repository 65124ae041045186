-- The formats that other programs rely on, and what a user reads in an error.
SET search_path = morphreg;
\pset null '(null)'

SELECT chain, agent_id, thread_id, thread_key(chain, thread_id),
       advisory_key(chain, agent_id, thread_id) = pinned AS is_pinned_key
FROM (VALUES ('event', 'agent-a', NULL, -516657226202830256),
             ('event', 'agent-a', 'ignored', -516657226202830256),
             ('memory', 'agent-a', NULL, -7096874915296593842),
             ('memory', 'agent-a', 't', 3199852822199965047),
             ('memory', 'agent-a', '', -9192172558846299574),
             ('memory', 'agent-a', '-', -4658783386639266743),
             ('memory', 'agent-a', 'None', 3017253102994349659),
             ('MEMORY', 'café', 'fil-é', 1342426913530337710))
     AS v(chain, agent_id, thread_id, pinned);
SELECT chain_name('Event'), chain_name('MEMORY'), thread_key('memory'),
       advisory_key('event', 'agent-a');

-- Records hashed by another implementation.
BEGIN;
\getenv top PG_ABS_SRCDIR
\set vectors :top /test/lib/chain-vectors.sql
\set ECHO none
\i :vectors
\set ECHO all
SELECT * FROM chain_verify('event', 'agent-a');
SELECT * FROM chain_heads;
SELECT seq, prev_hash FROM chain_append('event', 'agent-a', 'fourth');
ROLLBACK;

SELECT chain_name('audit');
SELECT chain_append('event', NULL, 'x');
SELECT chain_append('event', 'a', NULL);
SELECT chain_append('event', '', 'x');
SELECT chain_append('memory', 'a', 'x', repeat('t', 1025));
SELECT chain_verify('event', 'a', checkpoint_seq => 1);
SELECT chain_verify('event', 'a', checkpoint_seq => 1, checkpoint_hash => 'abc');
SELECT count(chain_lock('event', n::text)) FROM generate_series(1, 1001) AS n;
DELETE FROM chain_records;

BEGIN ISOLATION LEVEL REPEATABLE READ;
SELECT chain_lock('event', 'a');
ROLLBACK;

BEGIN READ ONLY;
SELECT chain_append('event', 'a', 'x');
ROLLBACK;
