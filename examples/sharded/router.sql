-- The router. It needs a foreign server "shards" with one partition for each primary.
CREATE EXTENSION plproxy;

-- Only a hint: if it is out of date, the primary answers MR002.
CREATE TABLE routes (tenant text PRIMARY KEY, shard int NOT NULL);

-- The move that is under way, so that it can be finished after a crash.
CREATE TABLE moves (tenant text PRIMARY KEY REFERENCES routes, source int NOT NULL, target int NOT NULL);

CREATE FUNCTION shard_of(name text) RETURNS int LANGUAGE sql STABLE
RETURN (SELECT shard FROM routes WHERE tenant = name);

CREATE FUNCTION place_order(tenant text, key text, OUT outcome text, OUT id uuid)
LANGUAGE plproxy AS $$ CLUSTER 'shards'; RUN ON shard_of(tenant); $$;

CREATE FUNCTION take_seat() RETURNS text
LANGUAGE plproxy AS $$ CLUSTER 'shards'; RUN ON shard_of('global'); $$;

CREATE FUNCTION leave_seat(ticket text) RETURNS boolean
LANGUAGE plproxy AS $$ CLUSTER 'shards'; RUN ON shard_of('global'); $$;
