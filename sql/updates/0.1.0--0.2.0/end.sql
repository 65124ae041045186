
-- Levels and grants for what the subjects above have added

CREATE VIEW morphreg.update_new_objects AS
SELECT * FROM morphreg.update_objects
WHERE object NOT IN (SELECT object FROM morphreg.update_old_objects);

DO $$
DECLARE
    wrong text;
BEGIN
    SELECT string_agg(name, ', ') INTO wrong FROM morphreg.update_new_objects o
    WHERE NOT EXISTS (SELECT FROM morphreg.update_levels l WHERE o.name = ANY (l.names));
    IF wrong IS NOT NULL THEN
        RAISE 'update_levels gives no level to: %', wrong;
    END IF;

    SELECT string_agg(name, ', ') INTO wrong
    FROM morphreg.update_levels, unnest(names) AS name
    WHERE name NOT IN (SELECT o.name FROM morphreg.update_objects o);
    IF wrong IS NOT NULL THEN
        RAISE 'update_levels names what does not exist: %', wrong;
    END IF;
END
$$;

-- The levels are written into the view: rows of a table would collide with themselves
-- under logical replication.  "level" is the least of the ladder from public to
-- superuser, and "levels" are all that grant_access gives the object with.
DO $do$
BEGIN
    EXECUTE format($view$
CREATE OR REPLACE VIEW morphreg.access_levels AS
WITH listed (name, level, levels) AS (VALUES %s)
SELECT CASE WHEN p.oid IS NULL THEN 'TABLE' ELSE 'FUNCTION' END AS kind,
       (pg_identify_object(d.classid, d.objid, 0)).identity AS object,
       CASE WHEN p.oid IS NULL THEN 'SELECT' ELSE 'EXECUTE' END AS privilege,
       coalesce(l.level, 'superuser') AS level,
       coalesce(l.levels, '{}') AS levels
FROM pg_extension e
JOIN pg_depend d ON d.refclassid = e.tableoid AND d.refobjid = e.oid AND d.deptype = 'e'
LEFT JOIN pg_proc p ON d.classid = p.tableoid AND d.objid = p.oid
LEFT JOIN pg_class c ON d.classid = c.tableoid AND d.objid = c.oid
LEFT JOIN listed l ON l.name = coalesce(p.proname, c.relname)
WHERE e.extname = 'morphreg' AND coalesce(p.oid, c.oid) IS NOT NULL
$view$, (
        WITH meaning (named, rank, level, levels) AS (VALUES
            ('public',    0, 'public',    '{}'::text[]),
            ('monitor',   1, 'monitor',   '{monitor, user, admin}'),
            ('user',      2, 'user',      '{user, admin}'),
            ('auditor',   3, 'admin',     '{auditor, admin}'),
            ('admin',     3, 'admin',     '{admin}'),
            ('superuser', 4, 'superuser', '{}')),
        given (name, named) AS (
            SELECT name, level FROM morphreg.update_old_objects
            UNION SELECT unnest(names), level FROM morphreg.update_levels)
        SELECT string_agg(line, ', ' ORDER BY name)
        FROM (SELECT name, format('(%L::name, %L, %L::text[])', name,
                     (array_agg(level ORDER BY rank))[1],
                     array_remove(array_agg(DISTINCT included ORDER BY included), NULL)) AS line
              FROM given JOIN meaning USING (named)
              LEFT JOIN unnest(levels) AS included ON true
              GROUP BY name) AS lines));
END
$do$;

-- First what is the same in every database, which dumps may leave out.  An old object
-- must get no GRANT or REVOKE here, or dumps would leave out all of its grants.
DO $$
DECLARE
    installer constant regrole :=
        (SELECT relowner FROM pg_class WHERE oid = 'morphreg.access_levels'::regclass);
    target record;
BEGIN
    -- Another superuser may be updating.  A table takes its sequences along.
    FOR target IN SELECT * FROM morphreg.update_new_objects ORDER BY type = 'sequence' LOOP
        EXECUTE format('ALTER %s %s OWNER TO %s', target.type, target.object, installer);
    END LOOP;

    FOR target IN SELECT * FROM morphreg.update_new_objects
                  JOIN morphreg.access_levels USING (object) LOOP
        -- Default privileges have reached the object.
        EXECUTE format('REVOKE ALL ON %s %s FROM %s', target.kind, target.object,
                       (SELECT concat_ws(', ', 'PUBLIC', string_agg(a.grantee::regrole::text, ', '))
                        FROM aclexplode(target.acl) a WHERE a.grantee NOT IN (0, installer)));
        IF target.level IN ('public', 'monitor') THEN
            EXECUTE format('GRANT %s ON %s %s TO %s', target.privilege, target.kind,
                           target.object, replace(target.level, 'monitor', 'pg_monitor'));
        END IF;
    END LOOP;
END
$$;

CREATE VIEW morphreg.update_old_grants AS
SELECT DISTINCT a.grantee, o.object, o.level
FROM morphreg.update_old_objects o, aclexplode(o.acl) a
WHERE a.privilege_type = o.privilege AND a.grantee <> o.owner;

-- Only its grants tell a role's level.  A DBA may have revoked a few of them, or given
-- a few to a role that has no level.  So a role has a level if it holds three quarters
-- of what the level adds, and three quarters of all that the level includes.
CREATE UNLOGGED TABLE morphreg.update_roles AS
SELECT grantee, level, held,
       held >= 0.75 * adds AND sum(held) OVER below >= 0.75 * sum(adds) OVER below AS has_level
FROM (SELECT r.grantee, l.level, l.rank, count(*) AS adds, count(g.object) AS held
      FROM (SELECT DISTINCT grantee FROM morphreg.update_old_grants WHERE grantee <> 0) r
      CROSS JOIN unnest('{monitor, user, admin}'::text[]) WITH ORDINALITY AS l (level, rank)
      JOIN morphreg.update_old_objects o ON o.level = l.level
      LEFT JOIN morphreg.update_old_grants g ON g.grantee = r.grantee AND g.object = o.object
      GROUP BY r.grantee, l.level, l.rank) AS counts
WINDOW below AS (PARTITION BY grantee ORDER BY rank);

-- A view's caller runs its function.  When a view moves to a new function, that goes to
-- exactly those who had the old one, whatever their level.
CREATE VIEW morphreg.update_successors AS
SELECT added.object, dropped.object AS predecessor
FROM morphreg.update_calls added
JOIN (TABLE morphreg.update_old_calls EXCEPT TABLE morphreg.update_calls) dropped USING (view)
WHERE added.object IN (SELECT object FROM morphreg.update_new_objects);

CREATE UNLOGGED TABLE morphreg.update_new_grants AS
SELECT r.grantee, a.object
FROM morphreg.update_new_objects JOIN morphreg.access_levels a USING (object)
JOIN morphreg.update_roles r ON r.has_level AND r.level = ANY (a.levels)
WHERE a.object NOT IN (SELECT object FROM morphreg.update_successors)
UNION
SELECT g.grantee, s.object
FROM morphreg.update_successors s JOIN morphreg.update_old_grants g ON g.object = s.predecessor;

-- Then what is particular to this database, which dumps must carry.
DO $$
DECLARE
    target record;
BEGIN
    FOR target IN SELECT * FROM morphreg.update_new_grants
                  JOIN morphreg.access_levels USING (object) ORDER BY object, grantee LOOP
        PERFORM morphreg.update_run_as_dba(format(
            'GRANT %s ON %s %s TO %s', target.privilege, target.kind, target.object,
            CASE target.grantee WHEN 0 THEN 'PUBLIC' ELSE target.grantee::regrole::text END));
    END LOOP;

    -- The DBA may have taken pg_monitor's level away.
    FOR target IN SELECT * FROM morphreg.update_new_objects
                  JOIN morphreg.access_levels USING (object)
                  WHERE level = 'monitor' AND object NOT IN (
                      SELECT object FROM morphreg.update_new_grants
                      WHERE grantee = 'pg_monitor'::regrole) LOOP
        PERFORM morphreg.update_run_as_dba(format(
            'REVOKE ALL ON %s %s FROM pg_monitor', target.kind, target.object));
    END LOOP;

    FOR target IN SELECT grantee::regrole, string_agg(level, ', ' ORDER BY level) AS levels
                  FROM morphreg.update_roles r
                  WHERE held > 0 AND NOT EXISTS (
                      SELECT FROM morphreg.update_roles higher
                      WHERE higher.grantee = r.grantee AND higher.has_level
                        AND array_position('{monitor, user, admin}', higher.level) >=
                            array_position('{monitor, user, admin}', r.level))
                  GROUP BY grantee ORDER BY grantee LOOP
        RAISE WARNING USING
            MESSAGE = format('role %s has only part of a morphreg access level: %s',
                             target.grantee, target.levels),
            DETAIL = 'It keeps its grants, and does not get what this version adds to that level.',
            HINT = 'Grant it the new objects that it needs, or call morphreg.grant_access.';
    END LOOP;
END
$$;

DROP VIEW morphreg.update_successors, morphreg.update_old_grants, morphreg.update_new_objects,
    morphreg.update_calls, morphreg.update_objects;
DROP TABLE morphreg.update_new_grants, morphreg.update_roles, morphreg.update_old_objects,
    morphreg.update_old_calls, morphreg.update_levels;
DROP FUNCTION morphreg.update_run_as_dba(text);
