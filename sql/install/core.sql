-- morphreg's install script.  The build joins it from the parts in sql/install.

\echo Use "CREATE EXTENSION morphreg" to load this file. \quit

-- Nothing that the schema may hold already must stand in for a built-in.
SET LOCAL search_path = pg_catalog, pg_temp;

-- A schema's owner can replace what is in it, and so run code as any caller.
DO $$
BEGIN
    IF NOT (SELECT r.rolsuper
            FROM pg_namespace n JOIN pg_roles r ON r.oid = n.nspowner
            WHERE n.nspname = 'morphreg') THEN
        RAISE insufficient_privilege USING
            MESSAGE = 'schema "morphreg" is owned by a role that is not a superuser',
            HINT = 'Drop the schema, or check what is in it and give it to a superuser.';
    END IF;
END
$$;

-- Tickets and operation

CREATE FUNCTION morphreg.renew(ticket text, lease interval)
RETURNS boolean
AS 'MODULE_PATHNAME', 'morphreg_renew' LANGUAGE c;
COMMENT ON FUNCTION morphreg.renew IS
    'move a ticket''s deadline to now plus lease; false if it has ended';

CREATE FUNCTION morphreg.guard(ticket text)
RETURNS boolean
AS 'MODULE_PATHNAME', 'morphreg_guard' LANGUAGE c;
COMMENT ON FUNCTION morphreg.guard IS
    'keep what a ticket holds from others until this transaction ends';

CREATE FUNCTION morphreg.reset(primitive text DEFAULT NULL)
RETURNS bigint
AS 'MODULE_PATHNAME', 'morphreg_reset' LANGUAGE c;
COMMENT ON FUNCTION morphreg.reset IS
    'empty this database''s state in memory; returns how many entries went';

CREATE FUNCTION morphreg.check_install()
RETURNS TABLE (item text, ok boolean, detail text)
AS 'MODULE_PATHNAME', 'morphreg_check_install' LANGUAGE c ROWS 6;
COMMENT ON FUNCTION morphreg.check_install IS
    'check preload, versions and memory headroom';

CREATE FUNCTION morphreg.stats_rows()
RETURNS TABLE (primitive text, metric text, value bigint)
AS 'MODULE_PATHNAME', 'morphreg_stats_rows' LANGUAGE c;
COMMENT ON FUNCTION morphreg.stats_rows IS 'the rows of the view stats';

CREATE VIEW morphreg.stats AS SELECT * FROM morphreg.stats_rows();
COMMENT ON VIEW morphreg.stats IS
    'entries, memory and counters of each primitive, for the whole cluster';
