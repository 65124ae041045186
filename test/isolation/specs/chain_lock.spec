# Who waits for a chain's lock, and who does not.

setup { CREATE TABLE own_chain (seq bigint); }
teardown { DROP TABLE own_chain; }

session s1
setup { SET search_path = public, morphreg; BEGIN; }
step s1_lock { SELECT chain_lock('event', 'a'); }
step s1_lock_memory { SELECT chain_lock('memory', 'a'); }
step s1_lock_raw { SELECT pg_advisory_xact_lock(-516657226202830256); }
step s1_insert { INSERT INTO own_chain VALUES (1); }
step s1_savepoint { SAVEPOINT s; }
step s1_undo { ROLLBACK TO s; }
step s1_commit { COMMIT; }

session s2
setup { SET search_path = public, morphreg; RESET lock_timeout; BEGIN; }
step s2_lock { SELECT chain_lock('event', 'a', 'any thread'); }
step s2_try { SELECT chain_try_lock('event', 'a'); }
step s2_try_pinned { SELECT chain_try_lock('event', 'agent-a'); }
step s2_try_raw { SELECT pg_try_advisory_xact_lock(advisory_key('event', 'a')); }
step s2_try_others {
	SELECT chain_try_lock('event', 'b') AS other_agent,
		   chain_try_lock('memory', 'a') AS no_thread,
		   chain_try_lock('memory', 'a', '') AS empty_thread;
}
step s2_read { SELECT max(seq) FROM own_chain; }
step s2_timeout { SET lock_timeout = '10ms'; }
step s2_commit { COMMIT; }

# A statement after the lock sees what the last holder wrote.
permutation s1_lock s1_insert s2_try s2_lock s1_commit s2_read s2_commit

# Other programs' advisory locks exclude ours, and ours theirs.
permutation s1_lock_raw s1_lock s2_try_pinned s2_try_raw s1_commit s2_try_pinned s2_commit

permutation s1_lock s1_lock_memory s2_try_others s1_commit s2_commit
permutation s1_savepoint s1_lock s2_lock s1_undo s1_commit s2_commit
permutation s1_lock s2_timeout s2_lock(*) s2_commit s1_commit
