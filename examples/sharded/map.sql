-- A primary's part of the map, and the owner check that reads it.
CREATE SCHEMA shard;
GRANT USAGE ON SCHEMA shard TO PUBLIC;

-- The tenants that this primary owns.
CREATE TABLE shard.tenants (tenant text PRIMARY KEY);

-- A name's tenant is what comes before its first slash.
--
-- The lock is advisory because waiters for those are served in turn: new calls cannot
-- keep a move waiting. Tenants share 64 of them, so that an export, which asks about
-- every name, cannot fill the lock table.
CREATE FUNCTION shard.owns(primitive text, name text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    wanted constant text := split_part(name, '/', 1);
BEGIN
    PERFORM pg_advisory_xact_lock_shared('shard.tenants'::regclass::int, hashtext(wanted) & 63);
    IF current_setting('transaction_isolation') = 'read committed' THEN
        PERFORM FROM shard.tenants WHERE tenant = wanted;
    ELSE
        -- The snapshot may be older than the lock. If the row has gone since, this fails.
        PERFORM FROM shard.tenants WHERE tenant = wanted FOR SHARE;
    END IF;
    RETURN FOUND;
END $$;

-- Waits for the tenant's calls in flight.
CREATE PROCEDURE shard.give_up(leaving text) LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock('shard.tenants'::regclass::int, hashtext(leaving) & 63);
    DELETE FROM shard.tenants WHERE tenant = leaving;
$$;

-- False if it has the tenant already.
CREATE FUNCTION shard.take(arriving text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO shard.tenants VALUES (arriving) ON CONFLICT DO NOTHING;
    RETURN FOUND;
END $$;
