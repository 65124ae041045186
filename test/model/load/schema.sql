-- Nothing here is unique: only morphreg keeps an order from being placed twice.
CREATE TABLE orders (id bigint GENERATED ALWAYS AS IDENTITY, key text NOT NULL);
CREATE INDEX ON orders (key);

-- A row for each committed append, written by the same transaction.
CREATE TABLE appends (agent text NOT NULL, seq bigint NOT NULL);
CREATE INDEX ON appends (agent);

-- What the pool's slots protect. Each remembers the fence of its last writer.
CREATE TABLE resources AS SELECT slot, 0::bigint AS fence FROM generate_series(1, 2) AS slot;

CREATE FUNCTION place_order(order_key jsonb) RETURNS jsonb LANGUAGE sql AS $$
	INSERT INTO orders (key) VALUES (order_key #>> '{}') RETURNING to_jsonb(id)
$$;

-- A backend that serves a client is mostly idle. This one stays inside the
-- extension, so that a signal lands there. It makes fifteen calls a lap.
CREATE PROCEDURE churn(laps int, agent text) LANGUAGE plpgsql AS $$
DECLARE
	name text;
	held text;
	request text;
BEGIN
	FOR lap IN 1..laps LOOP
		name := floor(random() * 50);
		BEGIN
			held := (morphreg.instance_acquire('churn', name, to_jsonb(repeat('s', lap % 9 * 70)),
				lease => CASE WHEN lap % 2 = 0 THEN interval '20 ms' END)).ticket;
			PERFORM morphreg.instance_settle(held, lap % 5 > 0, '"built"');
			request := (morphreg.pool_enqueue('churn', '20 ms', lap % 3 - 1, lap % 5 + 1, name)).ticket;
			PERFORM morphreg.watch(ARRAY[held, request]);
			PERFORM morphreg.pool_close(request) WHERE lap % 11 > 0;
			PERFORM morphreg.instance_release(held);
			PERFORM morphreg.ring_admit('churn', name, lap, repeat('n', lap % 300));
			PERFORM morphreg.pool_admit('churn', name, 'churn');
			PERFORM morphreg.pool_open('churn', name, 'churn', name, share => true, xact => true);
			PERFORM morphreg.pool_withdraw('churn', name);
			held := (morphreg.idem_begin(name, namespace => 'churn', retry => true, ttl => '5 ms', durable => lap % 2 = 0)).ticket;
			PERFORM morphreg.idem_complete(held, to_jsonb(repeat('r', lap % 9 * 70))) WHERE held IS NOT NULL;
			PERFORM morphreg.rate_take(rpad(name, lap % 9 * 70 + 2), 20, '20 ms', lap % 8, max_delay => '5 ms');
			PERFORM morphreg.rate_adjust(rpad(name, lap % 9 * 70 + 2), 20, '30 ms', lap % 9 - 4);
			INSERT INTO appends SELECT agent, seq FROM morphreg.chain_append('event', agent, name);
			IF lap % 7 = 0 THEN
				RAISE SQLSTATE 'UNDO1';
			END IF;
		EXCEPTION WHEN SQLSTATE 'UNDO1' OR configuration_limit_exceeded THEN
		END;
		COMMIT;
	END LOOP;
END
$$;

-- Takes ever smaller pieces of a budget until the smallest is refused too.
-- Returns the number of calls.
CREATE FUNCTION fill(primitive text) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
	size int := 32768;
	calls int := 0;
	ballast jsonb;
BEGIN
	WHILE size > 0 LOOP
		calls := calls + 1;
		IF calls > 10000 THEN
			RAISE 'the % budget does not fill', primitive;
		END IF;
		ballast := to_jsonb(repeat('b', size));
		BEGIN
			CASE primitive
				WHEN 'directory' THEN
					PERFORM morphreg.instance_create('ballast', ballast);
				WHEN 'idempotency' THEN
					PERFORM morphreg.idem_complete(ticket, ballast)
					FROM morphreg.idem_begin(gen_random_uuid()::text, namespace => 'ballast', durable => false);
				WHEN 'pool' THEN
					PERFORM morphreg.pool_requeue('churn', calls::text, 'ballast', resume => ballast);
			END CASE;
		EXCEPTION WHEN configuration_limit_exceeded THEN
			size := size / 8;
		END;
	END LOOP;
	RETURN calls;
END
$$;
