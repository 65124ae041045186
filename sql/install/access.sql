
-- Access

-- Every function, table and view of the extension, and the least level that may use
-- it.  A new function is for users, and a new table or view for superusers, unless
-- it is listed.  A view's function has the view's level, because the caller runs it.
CREATE VIEW morphreg.access_levels AS
WITH listed (level, names) AS (VALUES
    ('public', '{advisory_key, thread_key, chain_name, ring_admissions, pool_describe,
                 check_install}'::name[]),
    ('monitor', '{stats, stats_rows, idem_status}'),
    ('user', '{chain_records, chain_heads, pools, pool_sessions, pool_holds,
               pool_placements}'),
    ('admin', '{reset, idem_forget, instance_evict, pool_evict, instances,
                instances_rows, rings, rings_rows, idem_keys, idem_keys_rows}'),
    ('superuser', '{grant_access, revoke_access, chain_refuse_change}'))
SELECT CASE WHEN p.oid IS NULL THEN 'TABLE' ELSE 'FUNCTION' END AS kind,
       (pg_identify_object(d.classid, d.objid, 0)).identity AS object,
       CASE WHEN p.oid IS NULL THEN 'SELECT' ELSE 'EXECUTE' END AS privilege,
       coalesce(l.level, CASE WHEN p.oid IS NULL THEN 'superuser' ELSE 'user' END) AS level
FROM pg_extension e
JOIN pg_depend d ON d.refclassid = e.tableoid AND d.refobjid = e.oid AND d.deptype = 'e'
LEFT JOIN pg_proc p ON d.classid = p.tableoid AND d.objid = p.oid
LEFT JOIN pg_class c ON d.classid = c.tableoid AND d.objid = c.oid
LEFT JOIN listed l ON coalesce(p.proname, c.relname) = ANY (l.names)
WHERE e.extname = 'morphreg' AND coalesce(p.oid, c.oid) IS NOT NULL;
COMMENT ON VIEW morphreg.access_levels IS
    'the least access level that may use each of the extension''s objects';

CREATE FUNCTION morphreg.revoke_access(role_name text)
RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target record;
BEGIN
    IF NOT (SELECT rolsuper FROM pg_roles WHERE rolname = current_user) THEN
        RAISE insufficient_privilege USING
            MESSAGE = 'only a superuser may change access to morphreg',
            HINT = 'Ask a superuser to call this function.';
    ELSIF role_name IS NULL THEN
        RAISE null_value_not_allowed USING
            MESSAGE = 'argument "role_name" must not be null',
            HINT = 'Pass a value for "role_name".';
    ELSIF role_name = '' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'argument "role_name" must not be empty',
            HINT = 'Pass at least one character.';
    ELSIF octet_length(role_name) > 1024 THEN
        RAISE program_limit_exceeded USING
            MESSAGE = 'argument "role_name" is too long',
            HINT = 'Pass the name of a role.';
    ELSIF NOT EXISTS (SELECT FROM pg_roles WHERE rolname::text = role_name) THEN
        RAISE undefined_object USING
            MESSAGE = format('argument "role_name" names no role: "%s"', role_name),
            HINT = 'Pass the name as pg_roles shows it, without quotes.';
    END IF;

    -- The owner's own rights are not ours to take.
    IF role_name <> (SELECT pg_get_userbyid(extowner) FROM pg_extension
                     WHERE extname = 'morphreg') THEN
        FOR target IN SELECT * FROM morphreg.access_levels
                      WHERE level IN ('monitor', 'user', 'admin') LOOP
            EXECUTE format('REVOKE %s ON %s %s FROM %I',
                           target.privilege, target.kind, target.object, role_name);
        END LOOP;
    END IF;
    RETURN true;
END
$$;
COMMENT ON FUNCTION morphreg.revoke_access IS 'take away what grant_access gave a role';

CREATE FUNCTION morphreg.grant_access(role_name text, level text DEFAULT 'user')
RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    levels constant text[] := '{monitor, user, admin}';
    rank constant integer := array_position(levels, lower(coalesce(level, 'user') COLLATE "C"));
    target record;
BEGIN
    -- This checks the caller and the role, and lets a level be lowered.
    PERFORM morphreg.revoke_access(role_name);
    IF rank IS NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('argument "level" has the unknown value "%s"', left(level, 64)),
            HINT = 'Use one of ''monitor'', ''user'', ''admin''.';
    END IF;

    FOR target IN SELECT * FROM morphreg.access_levels a
                  WHERE a.level = ANY (levels[1:rank]) LOOP
        EXECUTE format('GRANT %s ON %s %s TO %I',
                       target.privilege, target.kind, target.object, role_name);
    END LOOP;
    RETURN true;
END
$$;
COMMENT ON FUNCTION morphreg.grant_access IS
    'set a role''s access level: monitor, user or admin';

-- Default privileges reach the objects above, and the schema.  Start from none.
DO $$
DECLARE
    grantees constant text := (
        SELECT concat_ws(', ', 'PUBLIC', string_agg(DISTINCT a.grantee::regrole::text, ', '))
        FROM pg_default_acl d, aclexplode(d.defaclacl) a
        WHERE a.grantee <> 0 AND pg_get_userbyid(a.grantee) <> current_user);
    target record;
BEGIN
    FOR target IN SELECT * FROM morphreg.access_levels LOOP
        EXECUTE format('REVOKE ALL ON %s %s FROM %s', target.kind, target.object, grantees);
        IF target.level IN ('public', 'monitor') THEN
            EXECUTE format('GRANT %s ON %s %s TO %s', target.privilege, target.kind,
                           target.object, replace(target.level, 'monitor', 'pg_monitor'));
        END IF;
    END LOOP;

    -- Whoever could create here could overload our functions.
    FOR target IN SELECT a.grantee FROM pg_namespace n, aclexplode(n.nspacl) a
                  WHERE n.nspname = 'morphreg' AND a.grantee <> n.nspowner LOOP
        EXECUTE format('REVOKE CREATE ON SCHEMA morphreg FROM %s CASCADE',
                       CASE target.grantee WHEN 0 THEN 'PUBLIC'
                                           ELSE target.grantee::regrole::text END);
    END LOOP;
END
$$;
GRANT USAGE ON SCHEMA morphreg TO PUBLIC;
