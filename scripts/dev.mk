# Developer targets; docs/development.md describes them. None needs PGXS to
# start, and none installs morphreg outside a temporary directory.

.PHONY: test soak bench test-clients

scripts := PG_CONFIG='$(PG_CONFIG)' $(here)scripts

test:
	@$(scripts)/run-tests $(TESTS)

soak:
	@$(scripts)/with-cluster /usr/bin/python3 test/model/run.py --soak $(ARGS)

bench:
	@PG_CONFIG='$(PG_CONFIG)' $(here)test/bench/run $(ARGS)

test-clients:
	@PG_CONFIG='$(PG_CONFIG)' $(here)test/clients/run $(ARGS)
