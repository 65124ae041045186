# However a guarded instance loses its key, it has no successor until the guarding
# transaction ends.

setup {
	CREATE TABLE host AS SELECT id, ticket FROM morphreg.instance_acquire('doc', 'k', host => true);
	CREATE TABLE draft AS SELECT ticket FROM morphreg.instance_create('doc');
}
teardown { DROP TABLE host, draft; DO $$ BEGIN PERFORM morphreg.reset('directory'); END $$; }

session s1
setup { SET search_path = morphreg, public; BEGIN; }
step s1_guard { SELECT guard(ticket) FROM host; }
step s1_guard_undone { SAVEPOINT s; SELECT guard(ticket) FROM host; ROLLBACK TO s; }
step s1_commit { COMMIT; }
step s1_rollback { ROLLBACK; }

session s2
setup { SET search_path = morphreg, public; }
step s2_settle { SELECT instance_settle(ticket, true) FROM host; }
step s2_lapse { SELECT renew(ticket, '1ms'), pg_sleep(0.002) FROM host; }
step s2_renew { SELECT renew(ticket, '1h') FROM host; }
step s2_poison { SELECT instance_settle(ticket, false) FROM host; }
step s2_unfile { SELECT instance_unfile(ticket) FROM host; }
step s2_evict { SELECT instance_evict(id) FROM host; }
step s2_acquire { SELECT created FROM instance_acquire('doc', 'k', xact => true); }
step s2_others {
	SELECT (SELECT count(*) FROM instance_attach('doc', 'k')) AS attached,
		   (SELECT count(*) FROM instance_lookup('doc', 'k')) AS found,
		   (SELECT instance_promote(ticket, 'k') FROM draft) AS promoted;
}

session s3
setup { SET search_path = morphreg, public; }
step s3_guard { BEGIN; SELECT guard(ticket) FROM host; }
step s3_commit { COMMIT; }

# The lease ends on time, but the instance keeps its host until the commit.
permutation s2_settle s1_guard s2_lapse s2_renew s2_acquire s1_commit s2_acquire

# A holder that comes too late cannot write.
permutation s2_lapse s2_acquire s1_guard s1_rollback

permutation s1_guard s2_poison s2_acquire s2_others s1_commit s2_acquire
permutation s1_guard s2_unfile s2_acquire s1_rollback s2_others
permutation s1_guard s2_evict s2_renew s2_acquire s1_commit s2_acquire
permutation s1_guard_undone s2_unfile s2_acquire s1_commit s2_acquire

# The last of several guards decides.
permutation s1_guard s3_guard s2_unfile s1_commit s2_acquire s3_commit s2_acquire
