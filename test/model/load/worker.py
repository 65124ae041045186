"""One client of the load. It survives the faults that were injected, and no others."""

import random
import threading
import time

from wire import CONNECTION_LOST, Failed, Wire, invocation

from load.jobs import JOBS

PRIMITIVES = {
    "instance": "directory",
    "idem": "idempotency",
    "renew": "renew and guard",
    "guard": "renew and guard",
}


class Worker(threading.Thread):
    def __init__(self, round_, seed):
        super().__init__(daemon=True)
        self.round = round_
        self.ledger = round_.ledger
        self.tally = round_.tally
        self.rng = random.Random(seed)
        self.wire = None
        self.crashes_at_connect = 0
        self.kept = None
        self.failure = None

    def sql(self, statement):
        return self.wire.run(statement)

    def call(self, function, **arguments):
        """The one row of a morphreg function, or None."""
        rows = self.rows(function, **arguments)
        return rows[0] if rows else None

    def rows(self, function, **arguments):
        prefix = function.partition("_")[0]
        self.tally.add(self.tally.calls, PRIMITIVES.get(prefix, prefix))
        return self.sql(invocation(function, arguments))

    def chance(self, probability):
        return self.rng.random() < probability

    def commit_or_not(self):
        committing = self.chance(0.85)
        self.sql("COMMIT" if committing else "ROLLBACK")
        return committing

    def run(self):
        try:
            while not self.round.over.is_set():
                self.attempt(self.work)
        except Exception as failure:  # noqa: BLE001 - the main thread raises it
            self.failure = failure
        finally:
            self.disconnect()

    def disconnect(self):
        wire, self.wire = self.wire, None
        if wire:
            wire.close()

    def work(self):
        if not self.wire:
            self.crashes_at_connect = self.round.crashes_over
            self.wire = Wire()
        job = self.rng.choices(list(JOBS), JOBS.values())[0]
        if self.chance(0.3):
            self.sql(f"SET morphreg.durable_leases = {self.chance(0.6)}")
        hurried = self.chance(0.1)
        if hurried:
            self.sql(f"SET statement_timeout = {self.rng.randint(1, 4)}")
        job(self)
        self.tally.add(self.tally.jobs, job.__name__)
        if hurried:
            self.sql("RESET statement_timeout")

    def clean_up(self):
        self.sql("ROLLBACK" if self.wire.link.transaction_status else "")
        self.sql("DISCARD ALL")

    def attempt(self, action):
        try:
            action()
        except Failed as failure:
            fault = self.explain(failure)
            self.tally.add(self.tally.faults, fault)
            if failure.sqlstate in ("57014", "53400") and self.wire:
                self.attempt(self.clean_up)
            else:
                self.disconnect()
                time.sleep(0.02 if self.round.crashes_begun > self.round.crashes_over else 0)

    def explain(self, failure):
        """The fault behind a failure. A failure that no fault explains is raised."""
        if failure.sqlstate == "57014":
            return "statement_timeout" if "statement timeout" in str(failure) else "query cancel"
        if failure.sqlstate == "53400":
            return "calls refused by a full budget"
        if failure.sqlstate in ("57P01", CONNECTION_LOST) and self.wire in self.round.terminated:
            return "pg_terminate_backend"
        if (
            failure.sqlstate in ("57P02", CONNECTION_LOST)
            and self.round.crashes_begun > self.crashes_at_connect
        ):
            return "connections lost or refused in a crash"
        raise failure
