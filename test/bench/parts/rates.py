"""Rate limits: inside the server, and with a million buckets."""

import statistics
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import psycopg
from in_server import REPEATS, microseconds, prepare_calls
from report import WHOLE, Figure, table
from throughput import CLIENTS, median_of, median_ratio, postgres_load
from workloads import Workload

Connection = psycopg.Connection[Any]

FEW, MANY = 1000, 1_000_000

# No bucket refills while this runs, so there are as many as were made.
TAKE = """SELECT count(allowed) FROM
          (SELECT ({schema}.rate_take(a, 1, '1 hour', 1, 1000000)).allowed FROM {calls}) AS taken"""
FILL = """SELECT count(morphreg.rate_adjust(lpad(i::text, greatest(%s, length(i::text))),
                                            1, '1 hour', 1, 1000000))
          FROM generate_series(1, %s) AS i"""


def metric(db: Connection, name: str) -> int:
    query = "SELECT value FROM morphreg.stats WHERE primitive = 'rate' AND metric = %s"
    return int(db.execute(query, [name]).fetchall()[0][0])


def make_buckets(db: Connection, count: int, key_bytes: int = 0) -> None:
    db.execute("SELECT morphreg.reset('rate')")
    db.execute(FILL, [key_bytes, count])
    if metric(db, "entries") != count:
        raise SystemExit(f"morphreg.rate_memory does not hold {count:,} buckets")


def costs(db: Connection, options: Namespace) -> Iterator[Figure]:
    def cost(calls: str, schema: str = "morphreg") -> float:
        return statistics.median(microseconds(db, TAKE, schema, calls) for _ in range(REPEATS))

    def rate(keys: int) -> float:
        call = "SELECT * FROM {schema}.rate_take(:k, 1, '1 hour', 1, 1000000);"
        take = Workload("rate take", f"\\set k random(1, {keys})", call)
        with postgres_load(options, db, CLIENTS, take, "morphreg") as load:
            return statistics.median(load.run(options.turn)[0] for _ in range(REPEATS))

    prepare_calls(db, "calls", FEW)
    prepare_calls(db, "spread", MANY)
    rounds = []
    for _ in range(options.rounds):
        make_buckets(db, FEW)
        few = {"few": cost("calls"), "ceiling": cost("calls", "ceiling"), "few a second": rate(FEW)}
        make_buckets(db, MANY)
        rounds.append(
            few | {"same": cost("calls"), "spread": cost("spread"), "many a second": rate(MANY)}
        )
    yield "µs inside the server", median_of(rounds, "few"), {"at_most": 0.5}
    yield "µs for the ceiling", median_of(rounds, "ceiling"), {}
    for label, over, under in [
        ("the same calls", "same", "few"),
        ("calls spread over all", "spread", "few"),
        ("spread, over a socket", "few a second", "many a second"),
    ]:
        ratio = median_ratio(rounds, over, under)
        yield f"cost at a million buckets ÷ a thousand: {label}", ratio, {"at_most": 1.5}


def measure(db: Connection, options: Namespace) -> Iterator[Figure]:
    make_buckets(db, FEW, key_bytes=40)
    yield "bytes for a bucket with a 40-byte key", metric(db, "memory_used") / FEW, WHOLE
    yield from costs(db, options)


def run(db: Connection, options: Namespace) -> None:
    table("Rate limits", measure(db, options))
