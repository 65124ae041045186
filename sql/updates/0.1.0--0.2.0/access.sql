
-- Access

-- The levels are those that access_levels lists, and need not form a ladder.
CREATE OR REPLACE FUNCTION morphreg.grant_access(role_name text, level text DEFAULT 'user')
RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    wanted constant text COLLATE "C" := lower(coalesce(level, 'user') COLLATE "C");
    target record;
BEGIN
    -- This checks the caller and the role, and lets a level be lowered.
    PERFORM morphreg.revoke_access(role_name);

    FOR target IN SELECT * FROM morphreg.access_levels WHERE wanted = ANY (levels) LOOP
        EXECUTE format('GRANT %s ON %s %s TO %I',
                       target.privilege, target.kind, target.object, role_name);
    END LOOP;
    IF NOT FOUND THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('argument "level" has the unknown value "%s"', left(level, 64)),
            HINT = format('Use one of %s.', (
                SELECT string_agg(quote_literal(known), ', ' ORDER BY size)
                FROM (SELECT known, count(*) AS size
                      FROM morphreg.access_levels, unnest(levels) AS known
                      GROUP BY known) AS sizes));
    END IF;
    RETURN true;
END
$$;
COMMENT ON FUNCTION morphreg.grant_access(text, text) IS
    'set a role''s access level to one that access_levels lists';
