-- Helpers for the pgTAP tests of idempotency keys.

-- What a repeat is told: its outcome, then any reply, error and attempt.
CREATE FUNCTION again(key text, fingerprint text DEFAULT NULL, retry boolean DEFAULT false)
RETURNS text LANGUAGE sql AS $$
    SELECT concat_ws(' ', outcome, reply, error, '#' || attempt,
                     CASE WHEN (ticket IS NULL) = (outcome = 'new') THEN 'wrong ticket' END)
    FROM idem_begin(key, fingerprint, retry => retry)
$$;

CREATE FUNCTION state_of(key text) RETURNS text LANGUAGE sql AS $$
    SELECT coalesce((SELECT state FROM idem_lookup(key)), 'unknown')
$$;

-- Whether that deadline is this long after some moment between "since" and now.
CREATE FUNCTION due_in(key text, period interval, since timestamptz)
RETURNS boolean LANGUAGE sql AS $$
    SELECT expires_at - period BETWEEN since AND clock_timestamp() FROM idem_lookup(key)
$$;

-- Runs a query in a subtransaction that rolls back, and returns its value.
CREATE FUNCTION undone(query text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    result text;
BEGIN
    EXECUTE query INTO result;
    RAISE SQLSTATE 'UNDO0';
EXCEPTION WHEN SQLSTATE 'UNDO0' THEN
    RETURN result;
END $$;

CREATE FUNCTION cannot_answer(ticket text, description text) RETURNS SETOF text
LANGUAGE sql AS $$
    SELECT throws_ok(format('SELECT idem_complete(%L, ''"stale"'')', ticket), 'MR001', NULL,
                     description || ' cannot complete')
    UNION ALL
    SELECT is(ARRAY[idem_fail(ticket, 'stale'), idem_release(ticket), renew(ticket, '1h')],
              '{f,f,f}', description || ' cannot fail, release or renew')
$$;

CREATE FUNCTION oversized() RETURNS text LANGUAGE sql AS $$ SELECT repeat('x', 1048577) $$;

CREATE FUNCTION counter(name text) RETURNS bigint LANGUAGE sql AS $$
    SELECT value FROM stats WHERE primitive = 'idempotency' AND metric = name
$$;
