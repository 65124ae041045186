
-- Moving tenants between primaries

-- src/core/shard/history.c explains the rows.
CREATE TABLE morphreg.shard_history (
    id         uuid NOT NULL,
    moves      bigint NOT NULL,
    expires_at timestamptz NOT NULL,
    mark       bytea NOT NULL,
    primitive  text NOT NULL,
    kind       text NOT NULL,
    name       text COLLATE "C" NOT NULL,
    CONSTRAINT shard_history_pkey PRIMARY KEY (id, name)
);
CREATE INDEX shard_history_expires_at_idx ON morphreg.shard_history (expires_at);
COMMENT ON TABLE morphreg.shard_history IS
    'the receipts, pools and leases that were imported, so that no repeat brings one back';
SELECT pg_extension_config_dump('morphreg.shard_history', '');

CREATE FUNCTION morphreg.shard_export()
RETURNS SETOF jsonb
AS 'MODULE_PATHNAME', 'morphreg_shard_export' LANGUAGE c;
COMMENT ON FUNCTION morphreg.shard_export IS
    'everything durable here that this server does not own';

CREATE FUNCTION morphreg.shard_import(item jsonb)
RETURNS boolean
AS 'MODULE_PATHNAME', 'morphreg_shard_import' LANGUAGE c;
COMMENT ON FUNCTION morphreg.shard_import IS
    'take in an item of an export; false if this server does not own it';

CREATE FUNCTION morphreg.shard_purge()
RETURNS bigint
AS 'MODULE_PATHNAME', 'morphreg_shard_purge' LANGUAGE c;
COMMENT ON FUNCTION morphreg.shard_purge IS
    'delete what this server does not own; returns how many things went';

INSERT INTO morphreg.update_levels
VALUES ('superuser', '{shard_history, shard_export, shard_import, shard_purge}');
