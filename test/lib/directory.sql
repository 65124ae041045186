-- Helpers for the pgTAP tests of the directory. A test keeps each answer under a
-- label: INSERT INTO taken SELECT 'label', * FROM instance_acquire(...)
CREATE TABLE taken (
    label text PRIMARY KEY, id bigint, ticket text, created boolean, hydration text,
    state jsonb, version bigint, owner text
);

CREATE FUNCTION taken_as(wanted text) RETURNS taken LANGUAGE plpgsql AS $$
DECLARE
    result taken;
BEGIN
    SELECT * INTO STRICT result FROM taken WHERE label = wanted;
    RETURN result;
END $$;

CREATE FUNCTION id(label text) RETURNS bigint RETURN (taken_as(label)).id;
CREATE FUNCTION ticket(label text) RETURNS text RETURN (taken_as(label)).ticket;

-- What the call answered.
CREATE FUNCTION answer(label text) RETURNS text LANGUAGE sql AS $$
    SELECT (created, hydration, state, version, owner)::text FROM taken_as(label)
$$;

-- The instance as it is now; NULL once it is gone.
CREATE FUNCTION shown(label text) RETURNS text LANGUAGE sql AS $$
    SELECT (key, attachments, hydration, state, version)::text FROM instance_find(id(label))
$$;

CREATE FUNCTION keys(type text) RETURNS text[] LANGUAGE sql AS $$
    SELECT ARRAY(SELECT key FROM instance_keys(type) AS key ORDER BY key COLLATE "C")
$$;

-- Two holders of a new, pending instance, labelled "KEY creator" and "KEY guest".
CREATE PROCEDURE share(key text, host boolean DEFAULT false) LANGUAGE sql AS $$
    INSERT INTO taken
    SELECT key || ' creator', * FROM instance_acquire('doc', key, host => host);
    INSERT INTO taken SELECT key || ' guest', * FROM instance_attach('doc', key);
$$;
