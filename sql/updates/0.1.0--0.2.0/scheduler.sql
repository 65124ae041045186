
-- Schedulers

CREATE FUNCTION morphreg.pool_nodes_rows()
RETURNS TABLE (node text, run text, state text, identity text, resume_bytes bigint,
               surfaced_at timestamptz, asked_at timestamptz)
AS 'MODULE_PATHNAME', 'morphreg_pool_nodes_rows' LANGUAGE c;
COMMENT ON FUNCTION morphreg.pool_nodes_rows IS 'the rows of the view pool_nodes';

CREATE VIEW morphreg.pool_nodes AS SELECT * FROM morphreg.pool_nodes_rows();
COMMENT ON VIEW morphreg.pool_nodes IS
    'every node that takes memory: placed, held or only remembered';

INSERT INTO morphreg.update_levels VALUES ('user', '{pool_nodes, pool_nodes_rows}');
