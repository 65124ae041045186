
-- Chain locks and hash chains

CREATE TABLE morphreg.chain_records (
    chain      text COLLATE pg_catalog."C" NOT NULL,
    agent_id   text COLLATE pg_catalog."C" NOT NULL,
    thread_key text COLLATE pg_catalog."C" NOT NULL,
    seq        bigint NOT NULL,
    thread_id  text COLLATE pg_catalog."C",
    content    text NOT NULL,
    created_at timestamptz NOT NULL,
    prev_hash  bytea NOT NULL,
    hash       bytea NOT NULL,
    CONSTRAINT chain_records_pkey PRIMARY KEY (chain, agent_id, thread_key, seq)
);
COMMENT ON TABLE morphreg.chain_records IS
    'the records of every hash chain, written by chain_append and never changed';
SELECT pg_catalog.pg_extension_config_dump('morphreg.chain_records', '');

CREATE FUNCTION morphreg.chain_refuse_change() RETURNS trigger
AS 'MODULE_PATHNAME', 'morphreg_chain_refuse_change' LANGUAGE c;
COMMENT ON FUNCTION morphreg.chain_refuse_change IS
    'trigger that keeps chain_records append-only';

CREATE TRIGGER append_only
BEFORE UPDATE OR DELETE OR TRUNCATE ON morphreg.chain_records
FOR EACH STATEMENT EXECUTE FUNCTION morphreg.chain_refuse_change();
ALTER TABLE morphreg.chain_records ENABLE ALWAYS TRIGGER append_only;
COMMENT ON TRIGGER append_only ON morphreg.chain_records IS
    'refuses UPDATE, DELETE and TRUNCATE, whatever session_replication_role is';

-- Conditions on the first three columns reach the primary key. Starting from the
-- records with seq 1 would read less, but would hide a chain that has lost its first.
CREATE VIEW morphreg.chain_heads AS
SELECT chain, agent_id, thread_key, seq, pg_catalog.encode(hash, 'hex') AS hash
FROM (SELECT DISTINCT ON (chain, agent_id, thread_key)
             chain, agent_id, thread_key, seq, hash
      FROM morphreg.chain_records
      ORDER BY chain DESC, agent_id DESC, thread_key DESC, seq DESC) AS heads;
COMMENT ON VIEW morphreg.chain_heads IS 'the last record of every hash chain';

CREATE FUNCTION morphreg.advisory_key(chain text, agent_id text, thread_id text DEFAULT NULL)
RETURNS bigint
AS 'MODULE_PATHNAME', 'morphreg_advisory_key' LANGUAGE c IMMUTABLE PARALLEL SAFE;
COMMENT ON FUNCTION morphreg.advisory_key IS 'the advisory lock key of a chain';

CREATE FUNCTION morphreg.thread_key(chain text, thread_id text DEFAULT NULL)
RETURNS text
AS 'MODULE_PATHNAME', 'morphreg_thread_key' LANGUAGE c IMMUTABLE PARALLEL SAFE;
COMMENT ON FUNCTION morphreg.thread_key IS
    'the thread_key under which a thread''s records are stored';

CREATE FUNCTION morphreg.chain_name(chain text)
RETURNS text
AS 'MODULE_PATHNAME', 'morphreg_chain_name' LANGUAGE c IMMUTABLE PARALLEL SAFE;
COMMENT ON FUNCTION morphreg.chain_name IS 'the stored spelling of a chain: event or memory';

CREATE FUNCTION morphreg.chain_lock(chain text, agent_id text, thread_id text DEFAULT NULL)
RETURNS bigint
AS 'MODULE_PATHNAME', 'morphreg_chain_lock' LANGUAGE c;
COMMENT ON FUNCTION morphreg.chain_lock IS
    'wait for a chain''s lock, hold it to the end of the transaction, and return its key';

CREATE FUNCTION morphreg.chain_try_lock(chain text, agent_id text, thread_id text DEFAULT NULL)
RETURNS boolean
AS 'MODULE_PATHNAME', 'morphreg_chain_try_lock' LANGUAGE c;
COMMENT ON FUNCTION morphreg.chain_try_lock IS 'take a chain''s lock if it is free';

CREATE FUNCTION morphreg.chain_append(
    chain text, agent_id text, content text, thread_id text DEFAULT NULL)
RETURNS TABLE (seq bigint, hash text, prev_hash text, created_at timestamptz)
AS 'MODULE_PATHNAME', 'morphreg_chain_append' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION morphreg.chain_append IS 'lock a hash chain and add a record to it';

CREATE FUNCTION morphreg.chain_head(chain text, agent_id text, thread_id text DEFAULT NULL)
RETURNS TABLE (seq bigint, hash text)
AS 'MODULE_PATHNAME', 'morphreg_chain_head' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION morphreg.chain_head IS
    'the last record of a hash chain; no row if it is empty';

CREATE FUNCTION morphreg.chain_verify(
    chain text, agent_id text, thread_id text DEFAULT NULL,
    checkpoint_seq bigint DEFAULT NULL, checkpoint_hash text DEFAULT NULL)
RETURNS TABLE (valid boolean, total_records bigint, verified_records bigint,
               first_broken_seq bigint, reason text)
AS 'MODULE_PATHNAME', 'morphreg_chain_verify' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION morphreg.chain_verify IS
    'check every record of a hash chain, and name the first bad one';
