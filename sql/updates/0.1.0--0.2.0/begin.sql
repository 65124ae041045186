-- morphreg 0.1.0 to 0.2.0.  CREATE EXTENSION runs this too, after 0.1.0's script.
-- The build joins begin.sql, the subjects in the order of their names, and end.sql.

\echo Use "ALTER EXTENSION morphreg UPDATE" to load this file. \quit

-- Nothing that the schema may hold already must stand in for a built-in.
SET LOCAL search_path = pg_catalog, pg_temp;

-- All that is named update_* is scaffolding, which end.sql uses and drops.  Its tables
-- are unlogged so that no publication carries their rows.

DO $$
BEGIN
    CREATE FUNCTION morphreg.update_run_as_dba(statement text) RETURNS void
    AS 'MODULE_PATHNAME', 'morphreg_update_run_as_dba' LANGUAGE c STRICT;
EXCEPTION WHEN undefined_function THEN
    RAISE object_not_in_prerequisite_state USING
        MESSAGE = 'the morphreg library is older than its SQL definitions',
        HINT = 'Install the matching library and restart the server.';
END
$$;

-- Each subject names the access level of every function, table, view and sequence that
-- it adds.  To put an object, old or new, in auditor as well, name it again.
CREATE UNLOGGED TABLE morphreg.update_levels (
    level text NOT NULL
        CHECK (level IN ('public', 'monitor', 'user', 'auditor', 'admin', 'superuser')),
    names name[] NOT NULL
);

CREATE VIEW morphreg.update_objects AS
SELECT coalesce(p.proname, c.relname) AS name, i.type, i.identity AS object,
       coalesce(p.proowner, c.relowner) AS owner,
       coalesce(p.proacl, c.relacl) AS acl
FROM pg_extension e
JOIN pg_depend d ON d.refclassid = e.tableoid AND d.refobjid = e.oid AND d.deptype = 'e'
LEFT JOIN pg_proc p ON d.classid = p.tableoid AND d.objid = p.oid
LEFT JOIN pg_class c ON d.classid = c.tableoid AND d.objid = c.oid,
pg_identify_object(d.classid, d.objid, 0) i
WHERE e.extname = 'morphreg' AND coalesce(p.proname, c.relname) !~ '^update_';

-- The functions behind each view.
CREATE VIEW morphreg.update_calls AS
SELECT r.ev_class AS view, o.object
FROM pg_rewrite r
JOIN pg_class v ON v.oid = r.ev_class AND v.relnamespace = 'morphreg'::regnamespace
JOIN pg_depend d ON d.classid = r.tableoid AND d.objid = r.oid
JOIN morphreg.update_objects o
  ON o.object = (pg_identify_object(d.refclassid, d.refobjid, 0)).identity
WHERE o.type = 'function';

CREATE UNLOGGED TABLE morphreg.update_old_calls AS TABLE morphreg.update_calls;

CREATE UNLOGGED TABLE morphreg.update_old_objects AS
SELECT o.name, o.owner, o.acl, a.object, a.privilege, a.level
FROM morphreg.update_objects o JOIN morphreg.access_levels a USING (object);
