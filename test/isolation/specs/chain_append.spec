# An append links to the true head or raises 40001, at every isolation level.

setup { SET search_path = morphreg; }
teardown {
	ALTER TABLE chain_records DISABLE TRIGGER append_only;
	TRUNCATE chain_records;
	ALTER TABLE chain_records ENABLE ALWAYS TRIGGER append_only;
}

session s1
setup { SET search_path = morphreg; }
step s1_begin { BEGIN; }
step s1_serializable { BEGIN ISOLATION LEVEL SERIALIZABLE; }
step s1_append { SELECT seq FROM chain_append('event', 'a', 's1'); }
step s1_batch {
	SELECT max(seq) FROM generate_series(1, 500) i, chain_append('event', 'a', i::text);
}
step s1_insert {
	INSERT INTO chain_records VALUES ('event', 'a', '-', 1, NULL, '', now(), '', '');
}
step s1_commit { COMMIT; }
step s1_rollback { ROLLBACK; }

session s2
setup { SET search_path = morphreg; }
step s2_repeatable { BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT; }
step s2_serializable { BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT; }
step s2_append { SELECT seq FROM chain_append('event', 'a', 's2'); }
step s2_append_other { SELECT seq FROM chain_append('event', 'b', 's2'); }
step s2_head { SELECT seq FROM chain_head('event', 'a'); }
step s2_lock_and_head { SELECT seq FROM chain_lock('event', 'a') k, chain_head('event', 'a', k::text); }
step s2_end { COMMIT; }
step s2_verify { SELECT * FROM chain_verify('event', 'a'); }
step s2_times {
	SELECT bool_and(created_at >= (SELECT max(created_at) FROM chain_records WHERE seq < r.seq))
	FROM chain_records r;
}

# The waiter's statement began before the head was written; its time is read after.
permutation s1_begin s1_append s2_append s1_append s1_commit s2_verify s2_times
permutation s1_begin s1_append s2_append s1_rollback s2_verify
permutation s1_begin s1_append s2_lock_and_head s1_commit

# A snapshot older than the head fails, and the retry links to that head.
permutation s2_repeatable s1_append s2_head s2_append s2_end s2_repeatable s2_append s2_end s2_verify
permutation s1_append s2_serializable s1_append s2_append s2_end s2_serializable s2_append s2_end s2_verify
permutation s1_begin s1_append s2_repeatable s2_append s1_commit s2_end

# No failure without a newer head.
permutation s1_begin s1_append s2_serializable s2_append s1_rollback s2_append s2_end s2_verify

# Different chains share an index page, but no predicate lock.
permutation s1_serializable s2_serializable s1_append s2_append_other s1_append s2_append_other s1_commit s2_end

# Readers neither wait for a batch nor see it.
permutation s1_append s1_begin s1_batch s2_head s2_verify s1_commit s2_head

# A writer that skips the lock causes no bare unique violation.
permutation s1_begin s1_insert s2_append s1_commit
