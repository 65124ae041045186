-- The application, on each primary. The router calls these functions by their names.

-- Nothing but the idempotency key keeps an order from being placed twice.
CREATE TABLE orders (
    id     uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    tenant text NOT NULL,
    key    text NOT NULL
);
CREATE INDEX ON orders (tenant);

CREATE FUNCTION insert_order(args jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    placed orders;
BEGIN
    INSERT INTO orders (tenant, key) VALUES (args ->> 'tenant', args ->> 'key')
    RETURNING * INTO placed;
    PERFORM morphreg.chain_append('shop.orders', placed.tenant, placed.id::text);
    RETURN to_jsonb(placed.id);
END $$;

CREATE FUNCTION place_order(tenant text, key text, OUT outcome text, OUT id uuid)
LANGUAGE sql AS $$
    SELECT outcome, (reply #>> '{}')::uuid
    FROM morphreg.idem_run(key, 'public.insert_order',
                           jsonb_build_object('tenant', tenant, 'key', key),
                           namespace => tenant, wait => '1s')
$$;

-- All tenants share one pool. It belongs to the tenant "global", which never moves.
CREATE FUNCTION take_seat() RETURNS text LANGUAGE sql AS $$
    SELECT ticket FROM morphreg.pool_open('global/checkout', lease => '5 min', wait => '1s')
$$;

CREATE FUNCTION leave_seat(ticket text) RETURNS boolean LANGUAGE sql AS $$
    SELECT morphreg.pool_close(ticket)
$$;
