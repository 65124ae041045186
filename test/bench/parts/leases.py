"""Durable leases: against a table and etcd, renewing, and the first call after a restart."""

import secrets
import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import psycopg
import servers
from in_server import REPEATS, seconds
from report import WHOLE, Figure, table
from throughput import CLIENTS, MANY_CLIENTS, median_of, median_ratio, pgbench, rotated
from workloads import WORKLOADS, Workload

Connection = psycopg.Connection[Any]

DURABLE = {"morphreg.durable_leases": "on", "morphreg.pool_memory": "128MB"}
FEW, MANY = 100, 100_000
POOL_SIZE = 10

PLAIN = next(workload for workload in WORKLOADS if workload.name == "pool open and close")
OPEN_AND_CLOSE = replace(PLAIN, calls=PLAIN.calls.replace("('p')", "('p', lease => '1h')"))
RENEW = Workload(
    "renew",
    "\\if :started = 0\n"
    "SELECT ticket, 1 AS started FROM held WHERE client = :client_id \\gset\n"
    "\\endif",
    "SELECT {schema}.renew(:ticket, '1h');",
)
HOLD = f"""CREATE TABLE held AS
           SELECT client, (morphreg.pool_open('p', lease => '1h')).ticket
           FROM generate_series(0, {CLIENTS - 1}) AS client"""

# Half of the tickets fill pools, and the other half have an instance each.
NAMES = "FROM generate_series(1, %s) AS i"
DEFINE = f"SELECT count(morphreg.pool_define(i::text, {POOL_SIZE})) {NAMES}"
OPEN = f"""SELECT min(ticket) {NAMES},
           morphreg.pool_open(((i - 1) / {POOL_SIZE} + 1)::text, lease => '1h')"""
ACQUIRE = f"SELECT count(*) {NAMES}, morphreg.instance_acquire('t', i::text, lease => '1h')"

# Each is true only if what it asks about has survived.
FIRST_CALLS = {
    "pool_open": "SELECT outcome = 'exhausted' FROM morphreg.pool_open('1')",
    "instance_acquire": "SELECT NOT created FROM morphreg.instance_acquire('t', '1')",
    "renew": "SELECT morphreg.renew(%(ticket)s, '1h')",
}


def require(db: Connection, query: str, values: dict[str, str] | None = None) -> None:
    if db.execute(query, values).fetchall() != [(True,)]:
        raise SystemExit(f"this should have been true: {query}")


def open_and_close(db: Connection, options: Namespace) -> Iterator[Figure]:
    def postgres_rate(who: str) -> float:
        db.execute("VACUUM")
        return pgbench(db, OPEN_AND_CLOSE, who, CLIENTS, options.seconds)

    def etcd_rate(leases: str) -> float:
        arguments = map(str, (port, CLIENTS, options.seconds, leases))
        return float(servers.output(options.tools / "etcd_load", *arguments))

    contenders = {
        "morphreg": partial(postgres_rate, "morphreg"),
        "the table recipe": partial(postgres_rate, "recipe"),
        "etcd, a lease for each round": partial(etcd_rate, "own"),
        "etcd, a lease for each client": partial(etcd_rate, "shared"),
    }
    with servers.etcd() as port:
        rounds = [
            {who: contenders[who]() for who in rotated(list(contenders), number)}
            for number in range(options.rounds)
        ]
    for who in contenders:
        yield f"opens and closes a second: {who}", median_of(rounds, who), WHOLE
    for who in list(contenders)[1:]:
        target = 2 if who.startswith("etcd") else 1
        yield f"÷ {who}", median_ratio(rounds, "morphreg", who), {"at_least": target}


def renew(db: Connection, options: Namespace, label: str) -> Iterator[Figure]:
    rounds = [
        {
            who: pgbench(db, RENEW, who, CLIENTS, options.seconds)
            for who in rotated(["morphreg", "ceiling"], number)
        }
        for number in range(options.rounds)
    ]
    require(db, "SELECT bool_and(morphreg.renew(ticket, '1h')) FROM held")
    yield f"renewals a second: {label}", median_of(rounds, "morphreg"), WHOLE
    yield "÷ ceiling", median_ratio(rounds, "morphreg", "ceiling"), {"at_least": 0.9}


def throughput(options: Namespace) -> Iterator[Figure]:
    (port,) = servers.free_ports(1)
    password = secrets.token_hex()
    ceiling = options.tools / "ceiling.so"
    settings = DURABLE | {
        "shared_preload_libraries": f"morphreg, {ceiling}",
        "listen_addresses": servers.LOOPBACK,
        "port": port,
    }
    with servers.stopped_cluster(settings) as home:
        with servers.running(home), servers.connect(home, port=port) as db:
            db.execute(f"CREATE EXTENSION morphreg; ALTER ROLE postgres PASSWORD '{password}'")
            db.execute("SELECT morphreg.pool_define('p', %s)", [MANY_CLIENTS])
            servers.create_recipes(db)
            servers.create_ceiling(db, ceiling)
            # Over TCP, as etcd's clients are.
            with servers.connect(servers.LOOPBACK, port=port, password=password) as remote:
                yield from open_and_close(remote, options)
            db.execute(HOLD)
            yield from renew(db, options, "a durable ticket")
        with servers.running(home), servers.connect(home, port=port) as db:
            yield from renew(db, options, "a ticket that has survived a restart")


def fill(home: str, tickets: int) -> str:
    """Returns one of the tickets."""
    with servers.running(home), servers.connect(home) as db:
        db.execute("CREATE EXTENSION morphreg")
        db.execute(DEFINE, [tickets // 2 // POOL_SIZE])
        db.execute(ACQUIRE, [tickets // 2])
        return str(db.execute(OPEN, [tickets // 2]).fetchall()[0][0])


def first_call(home: str, ticket: str, query: str) -> float:
    """Milliseconds, on a new server whose sweeper has just begun to load the rest."""
    with servers.running(home), servers.connect(home) as db:
        started = time.perf_counter()
        require(db, query, {"ticket": ticket})
        return (time.perf_counter() - started) * 1000


def restarts(options: Namespace) -> Iterator[Figure]:
    settings = DURABLE | {"shared_buffers": "128MB", "fsync": "off"}
    with servers.stopped_cluster(settings) as few, servers.stopped_cluster(settings) as many:
        tickets = {few: fill(few, FEW), many: fill(many, MANY)}
        for name, query in FIRST_CALLS.items():
            rounds = [
                {home: first_call(home, ticket, query) for home, ticket in tickets.items()}
                for _ in range(options.rounds * REPEATS)
            ]
            label = f"ms for a first `{name}` after a restart, with {MANY:,} tickets"
            yield label, median_of(rounds, many), {}
            yield f"÷ with {FEW}", median_ratio(rounds, many, few), {"at_most": 1.5}

        loads = []
        for _ in range(options.rounds):
            with servers.running(many), servers.connect(many) as db:
                loads.append(seconds(db, "SELECT morphreg.instance_count()") * 1000)
        yield "ms for a first `instance_count`, which loads all", statistics.median(loads), WHOLE


def run(db: Connection, options: Namespace) -> None:
    table("Durable leases", throughput(options))
    table("Restarts", restarts(options))
