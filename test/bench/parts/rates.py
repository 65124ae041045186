"""Rate limits: against the ceiling and Redis, inside the server, and with a million buckets."""

import statistics
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import psycopg
import servers
from in_server import REPEATS, microseconds, prepare_calls
from report import WHOLE, Figure, table
from throughput import CLIENTS, median_of, median_ratio, pgbench, redis_load, rotated
from workloads import Workload

Connection = psycopg.Connection[Any]

FEW, MANY = 1000, 1_000_000

# The same bucket and the same four answers, in floating point and with no change of limits.
REDIS_TAKE = """
local key, interval, burst, cost, max_delay = 'rate:' .. ARGV[1], 3600 / 100000, 100000, 1, 0
local time = redis.call('TIME')
local now = time[1] + time[2] / 1000000
local reset_after = math.max((redis.call('GET', key) or now) - now, 0)
local delay = math.max(reset_after + (cost - burst) * interval, 0)
local allowed = delay <= max_delay
if allowed then
  reset_after = reset_after + cost * interval
  redis.call('SET', key, now + reset_after, 'PX', math.ceil(reset_after * 1000))
end
local remaining = math.max(math.floor(burst - reset_after / interval), 0)
return string.format('%s %f %d %f', tostring(allowed), delay, remaining, reset_after)"""

# No bucket refills while this runs, so there are as many as were made.
TAKE = """SELECT count(allowed) FROM
          (SELECT ({schema}.rate_take(a, 1, '1 hour', 1, 1000000)).allowed FROM {calls}) AS taken"""
FILL = """SELECT count(morphreg.rate_adjust(lpad(i::text, greatest(%s, length(i::text))),
                                            1, '1 hour', 1, 1000000))
          FROM generate_series(1, %s) AS i"""


def workload(keys: int, limit: str) -> Workload:
    return Workload(
        "rate take",
        f"\\set k random(1, {keys})",
        f"SELECT * FROM {{schema}}.rate_take(:k, {limit});",
        recipe="",
        target=0,
        redis=(keys, 1, REDIS_TAKE),
    )


def metric(db: Connection, name: str) -> int:
    query = "SELECT value FROM morphreg.stats WHERE primitive = 'rate' AND metric = %s"
    return int(db.execute(query, [name]).fetchall()[0][0])


def make_buckets(db: Connection, count: int, key_bytes: int = 0) -> None:
    db.execute("SELECT morphreg.reset('rate')")
    db.execute(FILL, [key_bytes, count])
    if metric(db, "entries") != count:
        raise SystemExit(f"morphreg.rate_memory does not hold {count:,} buckets")


def over_a_socket(db: Connection, options: Namespace) -> Iterator[Figure]:
    take = workload(FEW, "100000, '1 hour'")
    with servers.redis() as socket:
        rounds = [
            {
                who: redis_load(options, socket, take)
                if who == "Redis"
                else pgbench(db, take, who, CLIENTS, options.seconds)[0]
                for who in rotated(["morphreg", "ceiling", "Redis"], number)
            }
            for number in range(options.rounds)
        ]
    yield "takes a second", median_of(rounds, "morphreg"), WHOLE
    yield "÷ ceiling", median_ratio(rounds, "morphreg", "ceiling"), {"at_least": 0.9}
    yield "÷ Redis", median_ratio(rounds, "morphreg", "Redis"), {"at_least": 1.5}


def costs(db: Connection, options: Namespace) -> Iterator[Figure]:
    def cost(calls: str, schema: str = "morphreg") -> float:
        return statistics.median(microseconds(db, TAKE, schema, calls) for _ in range(REPEATS))

    def rate(keys: int) -> float:
        take = workload(keys, "1, '1 hour', 1, 1000000")
        return float(pgbench(db, take, "morphreg", CLIENTS, options.seconds)[0])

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
    db.execute("SELECT morphreg.reset('rate')")
    yield from over_a_socket(db, options)
    yield from costs(db, options)


def run(db: Connection, options: Namespace) -> None:
    table("Rate limits", measure(db, options))
