-- The ring of an actor in the namespace "app", as "id=name id ...", most recent first.
CREATE FUNCTION ring(actor text) RETURNS text LANGUAGE sql AS $$
    SELECT coalesce(string_agg(concat_ws('=', id, name), ' '), '') FROM ring_snapshot('app', actor)
$$;
