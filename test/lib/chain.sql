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
