# Two transactions touch one ring. Neither waits, and the order is that of the commits.

teardown { DO $$ BEGIN PERFORM morphreg.reset('ring'); END $$; }

session s1
setup { SET search_path = morphreg; BEGIN ISOLATION LEVEL REPEATABLE READ; }
step s1_admit { SELECT ring_admit('app', 'ann', 'a') AND ring_admit('app', 'ann', 'b') AS admitted; }
step s1_read { SELECT id, name FROM ring_snapshot('app', 'ann'); }
step s1_commit { COMMIT; }
step s1_rollback { ROLLBACK; }

session s2
setup { SET search_path = morphreg; }
step s2_admit { SELECT ring_admit('app', 'ann', 'a', 'Acme') AND ring_admit('app', 'ann', 'c') AS admitted; }
step s2_clear { SELECT ring_clear('app', 'ann'); }
step s2_read { SELECT id, name FROM ring_snapshot('app', 'ann'); }

# A touch with no name keeps one that was committed meanwhile.
permutation s1_admit s2_read s2_admit s1_read s1_commit s2_read
permutation s1_admit s2_admit s1_rollback s2_read

# Clearing does not reach another transaction's pending touches.
permutation s2_admit s1_admit s2_clear s1_commit s2_read
