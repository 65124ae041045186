"""Connections that race, and sentences that are checked before they are printed."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from typing import Any, TypeVar

import psycopg
from psycopg.rows import namedtuple_row

Client = psycopg.Connection[Any]
Result = TypeVar("Result")

PATIENCE_SECONDS = 60


def connect() -> Client:
    """Connects to the server that PGHOST and its like name."""
    return psycopg.connect(autocommit=True, row_factory=namedtuple_row)


def row(client: Client, query: str, *values: object) -> Any:
    return client.execute(query, values).fetchone()


def value(client: Client, query: str, *values: object) -> Any:
    return row(client, query, *values)[0]


def race(count: int, work: Callable[[Client, int], Result]) -> list[Result]:
    """Runs work(client, number) on `count` new connections, released together."""
    start = Barrier(count, timeout=PATIENCE_SECONDS)

    def run(number: int) -> Result:
        with connect() as client:
            start.wait()
            return work(client, number)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(run, range(1, count + 1)))


def wait_for_waiters(count: int) -> None:
    """Returns once `count` connections are asleep inside morphreg."""
    query = """SELECT count(*) FROM pg_stat_activity
               WHERE backend_type = 'client backend' AND wait_event_type = 'Extension'"""
    deadline = time.monotonic() + PATIENCE_SECONDS
    with connect() as observer:
        while value(observer, query) < count:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{count} connections should have been waiting")
            time.sleep(0.01)


def scene(title: str) -> None:
    print(f"\n{title}", flush=True)


def report(sentence: str, *, expected: bool) -> None:
    """Prints what was observed, and stops the demo if it should not have happened."""
    print(f"  {'ok' if expected else 'WRONG'}  {sentence}", flush=True)
    if not expected:
        raise SystemExit(1)
