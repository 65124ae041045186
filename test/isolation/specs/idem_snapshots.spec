# Receipts that are newer than a snapshot are seen and changed, with no 40001.
# reset() empties memory, so that the next call has to read the table.

setup { CREATE TABLE tickets AS SELECT ticket FROM morphreg.idem_begin('old'); }
teardown {
	DO $$ BEGIN PERFORM morphreg.idem_forget(k) FROM unnest(ARRAY['old', 'a', 'b']) AS k; END $$;
	DROP TABLE tickets;
}

session s1
setup { SET search_path = public, morphreg; }
step s1_repeatable { BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM tickets; }
step s1_serializable { BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT count(*) FROM tickets; }
step s1_repeat_b { SELECT outcome, reply FROM idem_begin('b'); }
step s1_lookup_b { SELECT state FROM idem_lookup('b'); }
step s1_answer_a { SELECT idem_complete(ticket, '"a"') FROM idem_begin('a'); }
step s1_answer_old { SELECT idem_complete(ticket, '"old"') FROM tickets; }
step s1_forget_b { SELECT idem_forget('b'); }
step s1_commit { COMMIT; }

session s2
setup { SET search_path = public, morphreg; }
step s2_serializable { BEGIN ISOLATION LEVEL SERIALIZABLE; }
step s2_lookup_a { SELECT state FROM idem_lookup('a'); }
step s2_answer_b { SELECT idem_complete(ticket, '"b"') FROM idem_begin('b'); }
step s2_renew_old { SELECT renew(ticket, '1h') FROM tickets; }
step s2_forget_old { SELECT idem_forget('old'); }
step s2_reset { DO $$ BEGIN PERFORM reset('idempotency'); END $$; }
step s2_commit { COMMIT; }
step s2_receipts { SELECT key, state, reply FROM idem_receipts ORDER BY key; }

permutation s1_repeatable s2_answer_b s2_renew_old s2_reset s1_repeat_b s1_answer_old s1_forget_b s1_commit s2_receipts
permutation s1_serializable s2_answer_b s2_renew_old s2_reset s1_repeat_b s1_answer_old s1_forget_b s1_commit s2_receipts

# An old snapshot does not revive a deleted receipt.
permutation s1_repeatable s2_forget_old s1_answer_old s1_commit s2_receipts

# With predicate locks on the table, this would be write skew.
permutation s1_serializable s2_serializable s1_lookup_b s2_lookup_a s1_answer_a s2_answer_b s1_commit s2_commit s2_receipts
