-- Helpers for the pgTAP tests of pools. A holder is a test's name for a ticket.
-- pgTAP counts tests in a table, so none may run inside what is rolled back.

CREATE TABLE holders (holder text PRIMARY KEY, ticket text, fence bigint);

CREATE FUNCTION ticket_of(holder text) RETURNS text LANGUAGE sql AS $$
    SELECT ticket FROM holders WHERE holder = $1
$$;
CREATE FUNCTION fence_of(holder text) RETURNS bigint LANGUAGE sql AS $$
    SELECT fence FROM holders WHERE holder = $1
$$;
CREATE FUNCTION remember(holder text, ticket text, fence bigint) RETURNS void LANGUAGE sql AS $$
    INSERT INTO holders VALUES ($1, $2, $3)
    ON CONFLICT (holder) DO UPDATE SET ticket = $2, fence = $3
$$;

-- Opens, with the holder as the node, and returns words such as 'slot 2 warm'.
-- Every call without a run also checks that pool_capacity foretold the outcome.
CREATE FUNCTION take(identity text, holder text, run text DEFAULT NULL,
                     branch text DEFAULT NULL, share boolean DEFAULT NULL,
                     lease interval DEFAULT NULL, xact boolean DEFAULT NULL)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    foretold boolean := (pool_capacity(identity, branch, share)).admitted;
    o record;
BEGIN
    o := pool_open(identity, holder, run, branch, share, NULL, lease, xact);
    IF run IS NULL AND foretold IS DISTINCT FROM (o.outcome <> 'exhausted') THEN
        RETURN format('%s, but admitted was %s', o.outcome, foretold);
    END IF;
    PERFORM remember(holder, o.ticket, o.fence);
    RETURN concat_ws(' ', o.outcome, o.slot,
                     CASE WHEN o.slot > 0 THEN CASE WHEN o.warm THEN 'warm' ELSE 'cold' END END);
END $$;

CREATE FUNCTION take_each(identity text, VARIADIC names text[]) RETURNS text LANGUAGE sql AS $$
    SELECT string_agg(take(identity, holder), ', ') FROM unnest(names) AS holder
$$;

CREATE FUNCTION give_back(VARIADIC names text[]) RETURNS boolean LANGUAGE sql AS $$
    SELECT bool_and(pool_close(ticket_of(holder))) FROM unnest(names) AS holder
$$;

-- Returns once the holder's lease has run out.
CREATE FUNCTION lapse(holder text) RETURNS void LANGUAGE sql AS $$
    SELECT renew(ticket_of(holder), '1 ms');
    SELECT pg_sleep(0.002);
$$;

-- The counts of pool_capacity that are not 0, such as 'slots 1, idle 1, admits 2'.
CREATE FUNCTION counts(identity text) RETURNS text LANGUAGE sql AS $$
    SELECT coalesce(string_agg(key || ' ' || value, ', ' ORDER BY n), '')
    FROM pool_capacity($1) AS c, json_each_text(to_json(c)) WITH ORDINALITY AS e(key, value, n)
    WHERE key NOT IN ('identity', 'pool', 'overflow', 'admitted') AND value <> '0'
$$;

CREATE FUNCTION admit(identity text, node text, run text) RETURNS text LANGUAGE sql AS $$
    SELECT admission FROM pool_admit(identity, node, run)
$$;

CREATE FUNCTION held_nodes(run text) RETURNS text LANGUAGE sql AS $$
    SELECT coalesce(string_agg(node, ' ' ORDER BY node), '')
    FROM pool_holds WHERE run = $1 AND state = 'held'
$$;
CREATE FUNCTION placed_nodes(run text) RETURNS text LANGUAGE sql AS $$
    SELECT coalesce(string_agg(node, ' ' ORDER BY node), '') FROM pool_placements WHERE run = $1
$$;

-- The SQLSTATE of a statement; 00000 if it succeeds.
CREATE FUNCTION state_of(statement text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE statement;
    RETURN '00000';
EXCEPTION WHEN OTHERS THEN
    RETURN SQLSTATE;
END $$;
