
-- Named chains

COMMENT ON FUNCTION morphreg.chain_name IS 'the stored spelling of a chain''s name';
COMMENT ON TABLE morphreg.chain_records IS
    'the records of every hash chain but those of tracked tables';

-- Tracked tables

CREATE TABLE morphreg.tracked_records (
    chain      text COLLATE "C" NOT NULL,
    agent_id   text COLLATE "C" NOT NULL,
    thread_key text COLLATE "C" NOT NULL,
    seq        bigint NOT NULL,
    thread_id  text COLLATE "C",
    content    text NOT NULL,
    created_at timestamptz NOT NULL,
    prev_hash  bytea NOT NULL,
    hash       bytea NOT NULL,
    CONSTRAINT tracked_records_pkey PRIMARY KEY (chain, agent_id, thread_key, seq)
);
COMMENT ON TABLE morphreg.tracked_records IS 'the records of every tracked table';
SELECT pg_extension_config_dump('morphreg.tracked_records', '');

CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON morphreg.tracked_records
FOR EACH STATEMENT EXECUTE FUNCTION morphreg.chain_refuse_change();
ALTER TABLE morphreg.tracked_records ENABLE ALWAYS TRIGGER append_only;
COMMENT ON TRIGGER append_only ON morphreg.tracked_records IS
    'refuses UPDATE, DELETE and TRUNCATE, whatever session_replication_role is';

CREATE TABLE morphreg.tracked_tables (
    chain    text COLLATE "C" CONSTRAINT tracked_tables_pkey PRIMARY KEY,
    relation regclass NOT NULL,
    active   boolean NOT NULL,
    split_by text COLLATE "C",
    omit     text[] COLLATE "C" NOT NULL,
    columns  text[] COLLATE "C" NOT NULL
);
CREATE INDEX tracked_tables_relation ON morphreg.tracked_tables (relation);
COMMENT ON TABLE morphreg.tracked_tables IS 'the chain of each table that is or was tracked';

-- A dropped table leaves its number behind, which could mean another after a restore.
SELECT pg_extension_config_dump('morphreg.tracked_tables',
    'WHERE relation::pg_catalog.oid IN (SELECT oid FROM pg_catalog.pg_class)');

CREATE FUNCTION morphreg.chain_capture()
RETURNS trigger
AS 'MODULE_PATHNAME', 'morphreg_chain_capture' LANGUAGE c;
COMMENT ON FUNCTION morphreg.chain_capture IS
    'trigger that records the changes to a tracked table';

CREATE FUNCTION morphreg.chain_track(
    relation text, split_by text DEFAULT NULL, omit text[] DEFAULT NULL)
RETURNS bigint
AS 'MODULE_PATHNAME', 'morphreg_chain_track' LANGUAGE c;
COMMENT ON FUNCTION morphreg.chain_track IS
    'record every change to a table in a chain; returns how many records it wrote';

CREATE FUNCTION morphreg.chain_untrack(relation text)
RETURNS boolean
AS 'MODULE_PATHNAME', 'morphreg_chain_untrack' LANGUAGE c;
COMMENT ON FUNCTION morphreg.chain_untrack IS
    'stop recording the changes to a table; false if it was not tracked';

CREATE FUNCTION morphreg.chain_check_table(relation text)
RETURNS TABLE (problem text, key jsonb)
AS 'MODULE_PATHNAME', 'morphreg_chain_check_table' LANGUAGE c;
COMMENT ON FUNCTION morphreg.chain_check_table IS
    'compare a tracked table with its chains; no row if they agree';

-- Proofs

CREATE TABLE morphreg.chain_tree (
    chain      text COLLATE "C" NOT NULL,
    agent_id   text COLLATE "C" NOT NULL,
    thread_key text COLLATE "C" NOT NULL,
    seq        bigint NOT NULL,
    hashes     bytea NOT NULL,
    CONSTRAINT chain_tree_pkey PRIMARY KEY (chain, agent_id, thread_key, seq)
);
COMMENT ON TABLE morphreg.chain_tree IS
    'the Merkle tree nodes that end at every 64th record; they only make proofs fast';
SELECT pg_extension_config_dump('morphreg.chain_tree', '');

CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON morphreg.chain_tree
FOR EACH STATEMENT EXECUTE FUNCTION morphreg.chain_refuse_change();
ALTER TABLE morphreg.chain_tree ENABLE ALWAYS TRIGGER append_only;
COMMENT ON TRIGGER append_only ON morphreg.chain_tree IS
    'refuses UPDATE, DELETE and TRUNCATE, whatever session_replication_role is';

CREATE FUNCTION morphreg.chain_root(
    chain text, agent_id text, thread_id text DEFAULT NULL, size bigint DEFAULT NULL)
RETURNS TABLE (size bigint, root text)
AS 'MODULE_PATHNAME', 'morphreg_chain_root' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION morphreg.chain_root IS
    'the RFC 6962 root of a chain; no row if it is empty';

CREATE FUNCTION morphreg.chain_proof(
    chain text, agent_id text, seq bigint, thread_id text DEFAULT NULL, size bigint DEFAULT NULL)
RETURNS TABLE (size bigint, root text, path text[])
AS 'MODULE_PATHNAME', 'morphreg_chain_proof' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION morphreg.chain_proof IS
    'proof that a record is under a root';

CREATE FUNCTION morphreg.chain_consistency(
    chain text, agent_id text, old_size bigint, thread_id text DEFAULT NULL,
    size bigint DEFAULT NULL)
RETURNS TABLE (size bigint, root text, path text[])
AS 'MODULE_PATHNAME', 'morphreg_chain_consistency' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION morphreg.chain_consistency IS
    'proof that a root extends an older one';

CREATE FUNCTION morphreg.chain_build_trees()
RETURNS bigint
AS 'MODULE_PATHNAME', 'morphreg_chain_build_trees' LANGUAGE c;
COMMENT ON FUNCTION morphreg.chain_build_trees IS
    'store the tree nodes that chains lack; returns how many rows it wrote';

-- Erasure

CREATE TABLE morphreg.chain_erased (
    chain      text COLLATE "C" NOT NULL,
    agent_id   text COLLATE "C" NOT NULL,
    thread_key text COLLATE "C" NOT NULL,
    op         text COLLATE "C" NOT NULL,
    seq        bigint NOT NULL,
    hash       bytea NOT NULL,
    kept       bytea NOT NULL,
    log_seq    bigint NOT NULL,
    CONSTRAINT chain_erased_pkey PRIMARY KEY (chain, agent_id, thread_key, op, seq)
);
COMMENT ON TABLE morphreg.chain_erased IS
    'the hashes that stand in for erased records, and where morphreg.log vouches for them';
SELECT pg_extension_config_dump('morphreg.chain_erased', '');

CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON morphreg.chain_erased
FOR EACH STATEMENT EXECUTE FUNCTION morphreg.chain_refuse_change();
ALTER TABLE morphreg.chain_erased ENABLE ALWAYS TRIGGER append_only;
COMMENT ON TRIGGER append_only ON morphreg.chain_erased IS
    'refuses UPDATE, DELETE and TRUNCATE, whatever session_replication_role is';

-- The log is what counts, but it does not name a tracked table's agent.  The CASE keeps
-- the cast from other chains' records, whatever the plan.
CREATE VIEW morphreg.chain_erasures AS
SELECT entry ->> 'chain' AS chain, coalesce(entry ->> 'agent_id', e.agent_id) AS agent_id,
       entry ->> 'thread_key' AS thread_key, entry ->> 'op' AS op,
       (entry ->> 'seq')::bigint AS seq, coalesce((entry ->> 'records')::bigint, 1) AS records,
       entry ->> 'role' AS role, log.created_at AS erased_at, entry ->> 'reason' AS reason,
       log.seq AS log_seq
FROM (SELECT seq, created_at, CASE WHEN chain = 'morphreg.log' THEN content::jsonb END AS entry
      FROM morphreg.chain_records
      WHERE chain = 'morphreg.log' AND agent_id = '-' AND thread_key = '-') AS log
LEFT JOIN morphreg.chain_erased e ON e.log_seq = log.seq
WHERE entry ->> 'op' IN ('redact', 'prune');
COMMENT ON VIEW morphreg.chain_erasures IS 'what was erased, by whom, when and why';

CREATE FUNCTION morphreg.chain_redact(
    chain text, agent_id text, seq bigint, reason text, thread_id text DEFAULT NULL)
RETURNS boolean
AS 'MODULE_PATHNAME', 'morphreg_chain_redact' LANGUAGE c;
COMMENT ON FUNCTION morphreg.chain_redact IS
    'empty a record''s content; false if it is not there, or already redacted';

CREATE FUNCTION morphreg.chain_prune(
    chain text, agent_id text, older_than interval, thread_id text DEFAULT NULL)
RETURNS bigint
AS 'MODULE_PATHNAME', 'morphreg_chain_prune' LANGUAGE c;
COMMENT ON FUNCTION morphreg.chain_prune IS
    'delete a chain''s oldest records; returns how many went';

INSERT INTO morphreg.update_levels VALUES
    ('user', '{chain_root, chain_proof, chain_consistency}'),
    ('auditor', '{chain_records, chain_heads, chain_head, chain_verify, chain_root, chain_proof,
                  chain_consistency, tracked_records, tracked_tables, chain_check_table,
                  chain_erasures}'),
    ('admin', '{chain_track, chain_untrack, chain_capture, chain_redact, chain_prune,
                chain_build_trees}'),
    ('superuser', '{chain_tree, chain_erased}');

-- A subscriber gets the publisher's nodes, which would collide with its own.
SELECT morphreg.chain_build_trees()
WHERE NOT EXISTS (SELECT FROM pg_subscription_rel
                  WHERE srrelid = 'morphreg.chain_records'::regclass);
