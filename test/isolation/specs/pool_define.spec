# What others see of a definition, a resize or a drop, before and after its commit.

setup
{
	DO $$ BEGIN PERFORM morphreg.pool_define('p', 1); END $$;
	CREATE TABLE once (n int UNIQUE DEFERRABLE INITIALLY DEFERRED);
}
teardown
{
	DROP TABLE once;
	DO $$ BEGIN
		PERFORM morphreg.reset('pool');
		PERFORM morphreg.pool_drop(identity) FROM morphreg.pools;
	END $$;
}

session s1
setup { SET search_path = public, morphreg; BEGIN; }
step s1_define_new { SELECT pool_define('new', 1); }
step s1_grow { SELECT pool_define('p', 2); }
step s1_pause { SELECT pool_define('p', 0); }
step s1_drop { SELECT pool_drop('p'); }
step s1_savepoint { SAVEPOINT s; }
step s1_undo { ROLLBACK TO s; }
step s1_doom { INSERT INTO once VALUES (1), (1); }
step s1_commit { COMMIT; }
step s1_rollback { ROLLBACK; }

session s2
setup { SET search_path = public, morphreg; }
step s2_snapshot { BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM pools; }
step s2_open { SELECT outcome, slot FROM pool_open('p'); }
step s2_open_new { SELECT outcome, slot FROM pool_open('new'); }
step s2_admit { SELECT admission FROM pool_admit('p', 'n', 'r'); }
step s2_admit_new { SELECT admission FROM pool_admit('new', 'n', 'r'); }
step s2_warm_up { SELECT pool_close(ticket) FROM pool_open('p'); }
step s2_maintain { SELECT slot FROM pool_maintain('p'); }
step s2_read { SELECT pool, admits, admitted FROM pool_capacity('p'); }
step s2_define_new { SELECT pool_define('new', 3); }
step s2_resize { SELECT pool_define('p', 3); }
step s2_drop { SELECT pool_drop('p'); }
step s2_table { SELECT * FROM pools ORDER BY identity; }
step s2_commit { COMMIT; }

# A new pool and a resize count from the commit, even for an older snapshot.
permutation s1_define_new s2_open_new s2_admit_new s1_commit s2_open_new
permutation s2_open s1_grow s2_open s1_commit s2_open
permutation s1_pause s2_open s1_commit s2_read
permutation s2_snapshot s1_define_new s1_pause s1_commit s2_open_new s2_open s2_commit
permutation s1_grow s1_doom s1_commit s2_read

# An uncommitted drop admits nobody.
permutation s2_warm_up s1_drop s2_read s2_open s2_admit s2_maintain s1_commit s2_open s2_admit
permutation s1_savepoint s1_drop s2_open s1_undo s2_open s1_commit
permutation s2_open s1_drop s1_rollback

# Changes to one identity take turns.
permutation s1_define_new s2_define_new s1_commit s2_table
permutation s1_define_new s2_define_new s1_rollback s2_table
permutation s1_savepoint s1_grow s2_resize s1_undo s1_commit s2_read
permutation s1_drop s2_resize s1_commit s2_read
permutation s1_drop s2_drop s1_commit
permutation s1_grow s2_drop s1_commit s2_table s2_read
