
-- The queue

CREATE FUNCTION morphreg.pool_enqueue(
    identity text, lease interval, priority bigint DEFAULT 0, weight bigint DEFAULT 1,
    node text DEFAULT NULL)
RETURNS TABLE (status text, ticket text, fence bigint)
AS 'MODULE_PATHNAME', 'morphreg_pool_enqueue' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION morphreg.pool_enqueue IS
    'takes room in a pool, or a place in its queue, without waiting';

-- A function's columns cannot be added to, so these views move to new functions.
CREATE FUNCTION morphreg.pool_sessions_rows_2()
RETURNS TABLE (identity text, kind text, slot bigint, fence bigint, node text,
               run text, branch text, pid bigint, lifetime text, since timestamptz,
               expires_at timestamptz, weight bigint, application_name text)
AS 'MODULE_PATHNAME', 'morphreg_pool_sessions_rows' LANGUAGE c;
COMMENT ON FUNCTION morphreg.pool_sessions_rows_2 IS 'the rows of the view pool_sessions';

CREATE OR REPLACE VIEW morphreg.pool_sessions AS
SELECT * FROM morphreg.pool_sessions_rows_2();

CREATE FUNCTION morphreg.pool_holds_rows_2()
RETURNS TABLE (identity text, state text, "position" bigint, node text, run text,
               branch text, pid bigint, since timestamptz, hold jsonb, priority bigint,
               weight bigint, arrival bigint)
AS 'MODULE_PATHNAME', 'morphreg_pool_holds_rows' LANGUAGE c;
COMMENT ON FUNCTION morphreg.pool_holds_rows_2 IS 'the rows of the view pool_holds';

CREATE OR REPLACE VIEW morphreg.pool_holds AS
SELECT identity, state,
       CASE WHEN arrival IS NOT NULL THEN row_number() OVER turn END AS "position",
       node, run, branch, pid, since, hold, priority, weight
FROM morphreg.pool_holds_rows_2()
WINDOW turn AS (PARTITION BY identity ORDER BY priority DESC NULLS LAST, arrival);
COMMENT ON VIEW morphreg.pool_holds IS
    'callers waiting in pool_open, queued requests, and nodes that are held';

INSERT INTO morphreg.update_levels VALUES
    ('user', '{pool_enqueue, pool_sessions_rows_2, pool_holds_rows_2}');
