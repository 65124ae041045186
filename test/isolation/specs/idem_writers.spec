# One transaction at a time changes a key. The others wait as for a row lock.

setup {
	CREATE TABLE tickets AS
	SELECT key, ticket FROM unnest(ARRAY['a', 'b']) AS key, morphreg.idem_begin(key);
	CREATE FUNCTION ticket(text) RETURNS text
	RETURN (SELECT ticket FROM tickets WHERE key = $1);
}
teardown {
	DO $$ BEGIN PERFORM morphreg.idem_forget(key) FROM tickets; END $$;
	DROP TABLE tickets CASCADE;
}

session s1
setup { SET search_path = public, morphreg; SET deadlock_timeout = '1h'; BEGIN; }
step s1_complete { SELECT idem_complete(ticket('a'), '"s1"'); }
step s1_complete_b { SELECT idem_complete(ticket('b'), '"s1"'); }
step s1_release { SELECT idem_release(ticket('a')); }
step s1_renew { SELECT renew(ticket('a'), '1h'); }
step s1_savepoint { SAVEPOINT s; }
step s1_keep { RELEASE s; }
step s1_undo { ROLLBACK TO s; }
step s1_commit { COMMIT; }
step s1_rollback { ROLLBACK; }

session s2
setup { SET search_path = public, morphreg; SET deadlock_timeout = '10ms'; RESET lock_timeout; }
step s2_begin { BEGIN; }
step s2_complete { SELECT idem_complete(ticket('a'), '"s2"'); }
step s2_complete_b { SELECT idem_complete(ticket('b'), '"s2"'); }
step s2_fail { SELECT idem_fail(ticket('a'), 's2'); }
step s2_forget { SELECT idem_forget('a'); }
step s2_repeat { SELECT outcome, reply FROM idem_begin('a', retry => true); }
step s2_lookup { SELECT state, reply FROM idem_lookup('a'); }
step s2_timeout { SET lock_timeout = '10ms'; }
step s2_rollback { ROLLBACK; }

# Nobody sees a change before its commit.
permutation s1_complete s2_repeat s2_lookup s1_commit s2_repeat
permutation s1_release s2_repeat s1_commit s2_repeat

# The first answer to commit wins.
permutation s1_complete s2_complete s1_commit s2_repeat
permutation s1_complete s2_complete s1_rollback s2_repeat
permutation s1_release s2_fail s1_commit s2_lookup
permutation s1_complete s2_forget s1_commit s2_lookup

# ROLLBACK TO lets the waiter in, unless the key was changed before the savepoint too.
permutation s1_savepoint s1_complete s2_complete s1_undo s2_repeat s1_commit
permutation s1_renew s1_savepoint s1_complete s2_complete s1_undo s1_commit s2_repeat
permutation s1_savepoint s1_complete s2_fail s1_keep s1_commit s2_repeat

permutation s1_renew s2_timeout s2_complete(*) s2_lookup s1_commit

# s2 closes the cycle and finds the deadlock.
permutation s1_complete s2_begin s2_complete_b s1_complete_b(s2_complete) s2_complete(*) s2_rollback s1_commit s2_repeat
