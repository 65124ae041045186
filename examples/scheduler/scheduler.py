"""Two schedulers run eight jobs on a pool of two slots, and one worker is killed.

The PG* environment variables name the database.
"""

import multiprocessing
import sys
from datetime import timedelta
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import psycopg
from psycopg.rows import TupleRow, class_row
from worker import POOL, STEPS_PER_TURN, Checkpoint, Job, report, take_turn

RUNS = ("north", "south")
JOBS_PER_RUN = 4
SLOTS = 2
VICTIM = "north-2"

# pool_wait sees room in the pool, but not a worker that died before it opened.
LONGEST_WAIT = timedelta(seconds=1)

# A forked child would share its parent's connection.
processes = multiprocessing.get_context("spawn")


class Scheduler:
    """Dispatches the jobs of one run, each only once the pool has a place for it."""

    def __init__(self, db: psycopg.Connection[TupleRow], run: str) -> None:
        self.db = db
        self.run = run
        self.workers: dict[str, BaseProcess] = {}
        self.victim: str | None = VICTIM

    def run_to_end(self) -> None:
        """Make passes over the queue until every job has a result."""
        while True:
            # Reaping first means that a job whose worker is gone is read as it was left.
            self.workers = {n: w for n, w in self.workers.items() if w.is_alive()}
            queued = [job for job in self.unfinished() if job.name not in self.workers]
            if not queued and not self.workers:
                return
            self.make_pass(queued)
            self.sleep()

    def unfinished(self) -> list[Job]:
        """Read this run's share of the job table."""
        rows = self.db.cursor(row_factory=class_row(Job)).execute(
            "SELECT name, run, steps FROM example_jobs"
            " WHERE run = %s AND result IS NULL ORDER BY name",
            [self.run],
        )
        return rows.fetchall()

    def make_pass(self, queued: list[Job]) -> None:
        """Free the places kept for workers that are gone, then ask about each job."""
        self.db.execute("SELECT morphreg.pool_begin_pass(%s, %s)", [self.run, list(self.workers)])
        for job in queued:
            [(admission, resume)] = self.db.execute(
                "SELECT admission, resume FROM morphreg.pool_admit(%s, %s, %s)",
                [POOL, job.name, self.run],
            )
            if admission == "unread":
                sys.exit(f"the pool {POOL} has been dropped")
            if admission == "admitted":
                self.dispatch(job, resume)

        # This names a job when it is first held, and seldom after that.
        surfaced = self.db.execute(
            "SELECT node, morphreg.pool_describe(hold) FROM morphreg.pool_surface_waits(%s)",
            [self.run],
        )
        for name, reading in surfaced:
            report(name, "held", reading)

    def dispatch(self, job: Job, resume: Checkpoint | None) -> None:
        """Start a worker. The victim's dies in its second turn."""
        doomed = job.name == self.victim and resume is not None
        if doomed:
            self.victim = None
        worker = processes.Process(target=take_turn, args=(job, resume), kwargs={"doomed": doomed})
        worker.start()
        self.workers[job.name] = worker

    def sleep(self) -> None:
        """Wait for room if a job is held, else for a worker to end."""
        [(next_read,)] = self.db.execute("SELECT morphreg.pool_next_read(%s)", [self.run])
        if next_read is None:
            ends = [worker.sentinel for worker in self.workers.values()]
            wait(ends, LONGEST_WAIT.total_seconds())
        else:
            self.db.execute(
                "SELECT morphreg.pool_wait(%s, %s)",
                [self.run, min(next_read, LONGEST_WAIT)],
            )


def schedule(run: str) -> None:
    """Be the scheduler of one run."""
    with psycopg.connect(autocommit=True) as db:
        Scheduler(db, run).run_to_end()


def set_up() -> None:
    """Define the pool and fill the job table afresh."""
    jobs = [
        (f"{run}-{number}", run, STEPS_PER_TURN + number)
        for run in RUNS
        for number in range(1, JOBS_PER_RUN + 1)
    ]
    with psycopg.connect() as db:
        db.execute("SELECT morphreg.pool_define(%s, %s)", [POOL, SLOTS])
        db.execute(
            "CREATE TABLE IF NOT EXISTS example_jobs (name text PRIMARY KEY,"
            " run text NOT NULL, steps bigint NOT NULL, result bigint)"
        )
        db.execute("TRUNCATE example_jobs")
        db.cursor().executemany("INSERT INTO example_jobs VALUES (%s, %s, %s)", jobs)


def main() -> int:
    """Run both schedulers; succeed if all the work was done."""
    set_up()
    schedulers = [processes.Process(target=schedule, args=(run,)) for run in RUNS]
    for scheduler in schedulers:
        scheduler.start()
    for scheduler in schedulers:
        scheduler.join()

    with psycopg.connect() as db:
        [(done, total)] = db.execute("SELECT count(result), count(*) FROM example_jobs")
    sys.stdout.write(f"{done} of {total} jobs finished\n")
    return 0 if done == total else 1


if __name__ == "__main__":
    sys.exit(main())
