-- Helpers for the pgTAP tests of pool_enqueue and watch.
\ir pool.sql

-- Enqueues, with the holder as the node, and returns the status.
CREATE FUNCTION ask(identity text, holder text, priority bigint DEFAULT 0, weight bigint DEFAULT 1,
                    lease interval DEFAULT '1 h') RETURNS text LANGUAGE sql AS $$
    SELECT status FROM pool_enqueue(identity, lease, priority, weight, holder) AS e,
                       remember(holder, e.ticket, e.fence)
$$;

-- What watch says of each, such as 'held queued'.
CREATE FUNCTION statuses(VARIADIC names text[]) RETURNS text LANGUAGE sql AS $$
    SELECT string_agg(status, ' ') FROM watch(ARRAY(SELECT ticket_of(n) FROM unnest(names) AS n))
$$;

CREATE FUNCTION in_line(identity text) RETURNS text LANGUAGE sql AS $$
    SELECT coalesce(string_agg(node, ' ' ORDER BY position), '')
    FROM pool_holds WHERE identity = $1 AND position > 0
$$;

CREATE FUNCTION afresh(pool bigint, overflow bigint DEFAULT 0) RETURNS boolean LANGUAGE sql AS $$
    SELECT reset('pool');
    SELECT pool_define('p', pool, overflow);
$$;
