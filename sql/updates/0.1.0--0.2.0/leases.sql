
-- Durable leases, and watching tickets

-- src/core/lease/row.c explains the rows.  A dump leaves them out.
CREATE TABLE morphreg.leases (
    id           uuid NOT NULL,
    parent       uuid NOT NULL,
    serial       bigint NOT NULL,
    life         bigint NOT NULL,
    database     bigint NOT NULL,
    written_at   timestamptz NOT NULL,
    microseconds bigint NOT NULL,
    fence        bigint NOT NULL,
    flags        bigint NOT NULL,
    since        timestamptz NOT NULL,
    slot         bigint NOT NULL,
    weight       bigint NOT NULL,
    version      bigint NOT NULL,
    checksum     bigint NOT NULL,
    kind         text NOT NULL,
    primitive    text NOT NULL,
    name         text,
    key          text,
    label1       text,
    label2       text,
    label3       text,
    state        jsonb,
    CONSTRAINT leases_pkey PRIMARY KEY (id, serial)
);
CREATE INDEX leases_parent_idx ON morphreg.leases (parent);
COMMENT ON TABLE morphreg.leases IS
    'what committed transactions said about durable tickets; read it through the views';

CREATE FUNCTION morphreg.watch(
    tickets text[], seen text[] DEFAULT NULL, wait interval DEFAULT '0')
RETURNS TABLE (n bigint, status text, fence bigint)
AS 'MODULE_PATHNAME', 'morphreg_watch' LANGUAGE c ROWS 10;
COMMENT ON FUNCTION morphreg.watch IS
    'the tickets whose status is not the one last seen, waiting until there is one';

CREATE FUNCTION morphreg.instances_rows_2()
RETURNS TABLE (id bigint, type text, key text, owner text, attachments bigint,
               hydration text, state jsonb, version bigint, created_at timestamptz,
               application_name text, expires_at timestamptz)
AS 'MODULE_PATHNAME', 'morphreg_instances_rows' LANGUAGE c;
COMMENT ON FUNCTION morphreg.instances_rows_2 IS 'the rows of the view instances';

CREATE OR REPLACE VIEW morphreg.instances AS SELECT * FROM morphreg.instances_rows_2();

INSERT INTO morphreg.update_levels VALUES
    ('superuser', '{leases}'), ('user', '{watch}'), ('admin', '{instances_rows_2}');
