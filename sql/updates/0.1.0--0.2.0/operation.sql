
-- Operation

COMMENT ON FUNCTION morphreg.check_install IS
    'look for anything that would weaken a promise unnoticed';

-- src/idempotency/receipt.c knows this predicate, and keeps the index up without the executor.
CREATE INDEX idem_receipts_unresolved_idx ON morphreg.idem_receipts (expires_at)
WHERE state IN ('in_flight', 'abandoned');

CREATE FUNCTION morphreg.idem_unresolved_rows()
RETURNS TABLE (namespace text, key text, state text, kind text, attempt bigint,
               reserved_at timestamptz, expires_at timestamptz)
AS 'MODULE_PATHNAME', 'morphreg_idem_unresolved_rows' LANGUAGE c;
COMMENT ON FUNCTION morphreg.idem_unresolved_rows IS 'the rows of the view idem_unresolved';

CREATE VIEW morphreg.idem_unresolved AS SELECT * FROM morphreg.idem_unresolved_rows();
COMMENT ON VIEW morphreg.idem_unresolved IS
    'the keys that are in flight or abandoned, in memory or only in their receipts';

CREATE FUNCTION morphreg.pool_stats_rows()
RETURNS TABLE (identity text, capacity bigint, in_use bigint, waiting bigint, held bigint,
               opened bigint, exhausted bigint, lapsed bigint,
               wait_seconds double precision, oldest_wait_seconds double precision)
AS 'MODULE_PATHNAME', 'morphreg_pool_stats_rows' LANGUAGE c;
COMMENT ON FUNCTION morphreg.pool_stats_rows IS 'the rows of the view pool_stats';

CREATE VIEW morphreg.pool_stats AS SELECT * FROM morphreg.pool_stats_rows();
COMMENT ON VIEW morphreg.pool_stats IS 'gauges and counters for each defined pool';

INSERT INTO morphreg.update_levels VALUES
    ('monitor', '{pool_stats, pool_stats_rows}'),
    ('admin', '{idem_unresolved, idem_unresolved_rows}');
