-- Helpers for the pgTAP tests of chains. All work on an agent's event chain.

-- Appends n records in one statement, and returns the last seq.
CREATE FUNCTION append_many(agent text, n bigint) RETURNS bigint LANGUAGE sql AS $$
    SELECT max(seq) FROM generate_series(1, n) AS i, chain_append('event', agent, i::text)
$$;

CREATE FUNCTION append_and_roll_back(agent text, n bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM append_many(agent, n);
    RAISE SQLSTATE 'UNDO0';
EXCEPTION WHEN SQLSTATE 'UNDO0' THEN
END $$;

CREATE FUNCTION verdict(agent text, seq bigint DEFAULT NULL, hash text DEFAULT NULL)
RETURNS text LANGUAGE sql AS $$
    SELECT v::text FROM chain_verify('event', agent, NULL, seq, hash) AS v
$$;

-- The hash format, written again in SQL.
CREATE FUNCTION hashed_field(value text) RETURNS bytea LANGUAGE sql AS $$
    SELECT coalesce(int4send(length(b)) || b, '\xffffffff') FROM convert_to(value, 'UTF8') AS b
$$;
CREATE FUNCTION expected_hash(r chain_records) RETURNS bytea LANGUAGE sql AS $$
    SELECT sha256('morphreg:chain:v1\000'::bytea || r.prev_hash || int8send(r.seq)
        || int8send((extract(epoch FROM r.created_at) * 1000000)::bigint)
        || hashed_field(r.chain) || hashed_field(r.agent_id) || hashed_field(r.thread_id)
        || sha256(convert_to(r.content, 'UTF8')))
$$;

-- The value of a query, or its SQLSTATE, after a change that is then undone.
CREATE FUNCTION after(change text, query text DEFAULT $$SELECT verdict('a')$$) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    result text;
BEGIN
    EXECUTE change;
    EXECUTE query INTO result;
    RAISE SQLSTATE 'UNDO0';
EXCEPTION WHEN OTHERS THEN
    RETURN CASE SQLSTATE WHEN 'UNDO0' THEN result ELSE SQLSTATE END;
END $$;

-- RFC 6962, section 2.1, written again in SQL over an array of record hashes.
CREATE FUNCTION leaves(agent text) RETURNS bytea[] LANGUAGE sql AS $$
    SELECT array_agg(hash ORDER BY seq) FROM chain_records WHERE (chain, agent_id) = ('event', agent)
$$;
CREATE FUNCTION expected_root(d bytea[]) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    k int := 1;
BEGIN
    IF cardinality(d) = 1 THEN
        RETURN encode(sha256('\x00' || d[1]), 'hex');
    END IF;
    WHILE 2 * k < cardinality(d) LOOP
        k := 2 * k;
    END LOOP;
    RETURN encode(sha256(decode('01' || expected_root(d[:k]) || expected_root(d[k + 1:]), 'hex')), 'hex');
END $$;
