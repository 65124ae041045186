# When a slot passes from one connection to another.

setup
{
	DO $$ BEGIN PERFORM morphreg.pool_define('p', 1); END $$;
	CREATE TABLE held (ticket text, fence bigint);
}
teardown
{
	DROP TABLE held;
	DO $$ BEGIN PERFORM morphreg.reset('pool'), morphreg.pool_drop('p'); END $$;
}

session s1
setup { SET search_path = public, morphreg; }
step s1_begin { BEGIN; }
step s1_open { INSERT INTO held SELECT ticket, fence FROM pool_open('p'); }
step s1_open_xact { SELECT outcome FROM pool_open('p', xact => true); }
step s1_guard { SELECT guard(ticket) FROM held; }
step s1_close { SELECT pool_close(ticket) FROM held; }
step s1_admit { SELECT admission FROM pool_admit('p', 'n', 'run 1'); }
step s1_commit { COMMIT; }
step s1_rollback { ROLLBACK; }

session s2
setup { SET search_path = public, morphreg; }
step s2_open { SELECT outcome, warm FROM pool_open('p'); }
step s2_close { SELECT pool_close(ticket) FROM held; }
step s2_lapse { SELECT renew(ticket, '1 ms'), pg_sleep(0.002) FROM held; }
step s2_evict { SELECT pool_evict('p', fence) FROM held; }
step s2_drop { SELECT pool_drop('p'); }
step s2_define { SELECT pool_define('p', 1); }
step s2_reset { SELECT reset('pool'); }
step s2_admit { SELECT admission FROM pool_admit('p', 'n', 'run 2'); }
step s2_dispatched { SELECT outcome FROM pool_open('p', 'n', 'run 1'); }

session s3
setup { SET search_path = public, morphreg; }
step s3_guard { BEGIN; SELECT guard(ticket) FROM held; }
step s3_rollback { ROLLBACK; }

# Opens and closes count at once; a rollback undoes only the open.
permutation s1_begin s1_open s2_open s1_rollback s2_open
permutation s1_open s1_begin s1_close s2_open s1_rollback s1_guard
permutation s1_begin s1_open_xact s2_open s1_commit s2_open

# A ticket works from any connection, and only once.
permutation s1_open s2_close s2_open s1_close s2_open

# However a guarded ticket ends, its slot waits for every guard.
permutation s1_open s1_begin s1_guard s2_lapse s2_open s1_commit s2_open
permutation s1_open s1_begin s1_guard s2_evict s2_open s1_rollback s2_open
permutation s1_open s1_begin s1_guard s3_guard s2_close s1_commit s2_open s3_rollback s2_open

# Neither a reset nor dropping and defining the pool again gets around a guard.
permutation s1_open s3_guard s2_reset s2_open s3_rollback s2_open
permutation s1_open s3_guard s2_close s2_drop s2_define s2_open s3_rollback s2_open

# Two schedulers never leave on one slot, and the worker may be any connection.
permutation s1_begin s1_admit s2_admit s2_open s1_rollback s2_admit s2_dispatched
