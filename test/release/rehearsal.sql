
-- One of each thing that an update may add.  The release test builds this into a copy
-- of the update script; it is never shipped.

CREATE FUNCTION morphreg.rehearsal_pure() RETURNS bigint LANGUAGE sql RETURN 1;
CREATE VIEW morphreg.rehearsal_gauge AS SELECT 1 AS value;
CREATE SEQUENCE morphreg.rehearsal_counter;
CREATE TABLE morphreg.rehearsal_scratch (id bigint GENERATED ALWAYS AS IDENTITY);

-- One column more than any library fills.
CREATE FUNCTION morphreg.rehearsal_create(
    type text, state jsonb DEFAULT NULL, owner text DEFAULT NULL,
    lease interval DEFAULT NULL, xact boolean DEFAULT false)
RETURNS TABLE (id bigint, ticket text, created boolean, hydration text, state jsonb,
               version bigint, owner text, added text)
AS 'MODULE_PATHNAME', 'morphreg_instance_create' LANGUAGE c ROWS 1;

-- A dumped table, filled from existing rows.
CREATE TABLE morphreg.rehearsal_hashes (hash bytea PRIMARY KEY);
SELECT pg_extension_config_dump('morphreg.rehearsal_hashes', '');
INSERT INTO morphreg.rehearsal_hashes SELECT hash FROM morphreg.chain_records;

-- A view gains a column.
CREATE FUNCTION morphreg.rehearsal_rings_rows()
RETURNS TABLE (namespace text, actor text, entries bigint, touched_at timestamptz)
AS 'MODULE_PATHNAME', 'morphreg_rings_rows' LANGUAGE c;
CREATE OR REPLACE VIEW morphreg.rings AS
SELECT *, true AS added FROM morphreg.rehearsal_rings_rows();

INSERT INTO morphreg.update_levels VALUES
    ('public', '{rehearsal_pure}'),
    ('monitor', '{rehearsal_gauge}'),
    ('user', '{rehearsal_create}'),
    ('auditor', '{rehearsal_hashes, chain_records}'),
    ('admin', '{rehearsal_rings_rows, rehearsal_counter}'),
    ('superuser', '{rehearsal_scratch, rehearsal_scratch_id_seq}');
