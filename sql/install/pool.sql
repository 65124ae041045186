
-- Pool admission

CREATE TABLE morphreg.pools (
    identity text COLLATE "C" NOT NULL,
    pool     bigint NOT NULL CHECK (pool BETWEEN 0 AND 1000000),
    overflow bigint CHECK (overflow BETWEEN 0 AND 1000000),
    CONSTRAINT pools_pkey PRIMARY KEY (identity)
);
COMMENT ON TABLE morphreg.pools IS
    'pool definitions, written by pool_define; a NULL overflow is unlimited';
SELECT pg_extension_config_dump('morphreg.pools', '');

CREATE FUNCTION morphreg.pool_define(
    identity text, pool bigint, overflow bigint DEFAULT 0,
    unlimited boolean DEFAULT false)
RETURNS boolean
AS 'MODULE_PATHNAME', 'morphreg_pool_define' LANGUAGE c;
COMMENT ON FUNCTION morphreg.pool_define IS
    'define or resize a pool, at commit; true if it is new';

CREATE FUNCTION morphreg.pool_drop(identity text)
RETURNS boolean
AS 'MODULE_PATHNAME', 'morphreg_pool_drop' LANGUAGE c;
COMMENT ON FUNCTION morphreg.pool_drop IS
    'drop a pool that has no tickets out, at commit';

CREATE FUNCTION morphreg.pool_open(
    identity text, node text DEFAULT NULL, run text DEFAULT NULL,
    branch text DEFAULT NULL, share boolean DEFAULT false, wait interval DEFAULT '0',
    lease interval DEFAULT NULL, xact boolean DEFAULT false)
RETURNS TABLE (outcome text, ticket text, slot bigint, warm boolean, fence bigint,
               hold jsonb)
AS 'MODULE_PATHNAME', 'morphreg_pool_open' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION morphreg.pool_open IS 'open a session, waiting in turn for room';

CREATE FUNCTION morphreg.pool_close(ticket text)
RETURNS boolean
AS 'MODULE_PATHNAME', 'morphreg_pool_close' LANGUAGE c;
COMMENT ON FUNCTION morphreg.pool_close IS
    'give a session back; false if the ticket had ended';

CREATE FUNCTION morphreg.pool_maintain(
    identity text, older_than interval DEFAULT '0', lease interval DEFAULT NULL,
    xact boolean DEFAULT false)
RETURNS TABLE (ticket text, slot bigint, fence bigint)
AS 'MODULE_PATHNAME', 'morphreg_pool_maintain' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION morphreg.pool_maintain IS
    'claim the least recently maintained idle slot, if one is due';

CREATE FUNCTION morphreg.pool_capacity(
    identity text, branch text DEFAULT NULL, share boolean DEFAULT false)
RETURNS TABLE (identity text, pool bigint, slots bigint, idle bigint, in_use bigint,
               maintaining bigint, overflow bigint, overflow_in_use bigint,
               placements bigint, waiting bigint, admits bigint, admitted boolean)
AS 'MODULE_PATHNAME', 'morphreg_pool_capacity' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION morphreg.pool_capacity IS 'read a pool''s room';

CREATE FUNCTION morphreg.pool_evict(identity text, fence bigint)
RETURNS boolean
AS 'MODULE_PATHNAME', 'morphreg_pool_evict' LANGUAGE c;
COMMENT ON FUNCTION morphreg.pool_evict IS 'end the session with this fence';

CREATE FUNCTION morphreg.pool_admit(
    identity text, node text, run text, branch text DEFAULT NULL,
    share boolean DEFAULT false, lease interval DEFAULT '60s')
RETURNS TABLE (admission text, hold jsonb, resume jsonb)
AS 'MODULE_PATHNAME', 'morphreg_pool_admit' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION morphreg.pool_admit IS 'keep a place for a node, or hold it';

CREATE FUNCTION morphreg.pool_requeue(
    identity text, node text, run text, branch text DEFAULT NULL,
    attempt bigint DEFAULT NULL, resume jsonb DEFAULT NULL, detail text DEFAULT NULL)
RETURNS jsonb
AS 'MODULE_PATHNAME', 'morphreg_pool_requeue' LANGUAGE c;
COMMENT ON FUNCTION morphreg.pool_requeue IS
    'hand a node back to its queue, with a value to resume from';

CREATE FUNCTION morphreg.pool_begin_pass(run text, in_flight text[])
RETURNS bigint
AS 'MODULE_PATHNAME', 'morphreg_pool_begin_pass' LANGUAGE c;
COMMENT ON FUNCTION morphreg.pool_begin_pass IS
    'clear a run''s holds, and drop the placements of nodes not listed';

CREATE FUNCTION morphreg.pool_withdraw(run text, node text)
RETURNS boolean
AS 'MODULE_PATHNAME', 'morphreg_pool_withdraw' LANGUAGE c;
COMMENT ON FUNCTION morphreg.pool_withdraw IS 'forget a node altogether';

CREATE FUNCTION morphreg.pool_next_read(run text)
RETURNS interval
AS 'MODULE_PATHNAME', 'morphreg_pool_next_read' LANGUAGE c;
COMMENT ON FUNCTION morphreg.pool_next_read IS
    'how long a run''s scheduler may sleep; NULL if nothing is held';

CREATE FUNCTION morphreg.pool_wait(run text, wait interval)
RETURNS boolean
AS 'MODULE_PATHNAME', 'morphreg_pool_wait' LANGUAGE c;
COMMENT ON FUNCTION morphreg.pool_wait IS
    'sleep until a held node of the run would be admitted';

CREATE FUNCTION morphreg.pool_surface_waits(run text)
RETURNS TABLE (node text, identity text, kind text, message text, blocking boolean,
               hold jsonb)
AS 'MODULE_PATHNAME', 'morphreg_pool_surface_waits' LANGUAGE c ROWS 10;
COMMENT ON FUNCTION morphreg.pool_surface_waits IS
    'a run''s held nodes that are due to be reported';

CREATE FUNCTION morphreg.pool_describe(hold jsonb)
RETURNS text
AS 'MODULE_PATHNAME', 'morphreg_pool_describe' LANGUAGE c IMMUTABLE PARALLEL SAFE;
COMMENT ON FUNCTION morphreg.pool_describe IS 'a hold in words';

CREATE FUNCTION morphreg.pool_sessions_rows()
RETURNS TABLE (identity text, kind text, slot bigint, fence bigint, node text,
               run text, branch text, pid bigint, lifetime text, since timestamptz,
               expires_at timestamptz)
AS 'MODULE_PATHNAME', 'morphreg_pool_sessions_rows' LANGUAGE c;
COMMENT ON FUNCTION morphreg.pool_sessions_rows IS 'the rows of the view pool_sessions';

CREATE VIEW morphreg.pool_sessions AS SELECT * FROM morphreg.pool_sessions_rows();
COMMENT ON VIEW morphreg.pool_sessions IS
    'who holds what in each pool, one row for each ticket';

CREATE FUNCTION morphreg.pool_holds_rows()
RETURNS TABLE (identity text, state text, "position" bigint, node text, run text,
               branch text, pid bigint, since timestamptz, hold jsonb)
AS 'MODULE_PATHNAME', 'morphreg_pool_holds_rows' LANGUAGE c;
COMMENT ON FUNCTION morphreg.pool_holds_rows IS 'the rows of the view pool_holds';

CREATE VIEW morphreg.pool_holds AS SELECT * FROM morphreg.pool_holds_rows();
COMMENT ON VIEW morphreg.pool_holds IS
    'callers waiting in pool_open, and nodes that are held';

CREATE FUNCTION morphreg.pool_placements_rows()
RETURNS TABLE (identity text, node text, run text, branch text, since timestamptz,
               expires_at timestamptz)
AS 'MODULE_PATHNAME', 'morphreg_pool_placements_rows' LANGUAGE c;
COMMENT ON FUNCTION morphreg.pool_placements_rows IS
    'the rows of the view pool_placements';

CREATE VIEW morphreg.pool_placements AS SELECT * FROM morphreg.pool_placements_rows();
COMMENT ON VIEW morphreg.pool_placements IS
    'room that is kept for admitted nodes';
