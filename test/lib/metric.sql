CREATE FUNCTION metric(of_primitive text, name text) RETURNS bigint LANGUAGE sql AS $$
    SELECT value FROM stats WHERE primitive = of_primitive AND metric = name
$$;
