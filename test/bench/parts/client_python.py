"""The Python package: how soon freed room reaches the next of 500 waiting tasks."""

import asyncio
import statistics
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psycopg
import servers
from report import Figure, table

sys.path.append(str(Path(__file__).parents[3] / "clients/python/src"))

import morphreg

WAITING = 500
TURNS = 200
WORK = 0.002


class Relay:
    """Tasks take turns in a pool of one. Each queues again, so the queue keeps its length."""

    def __init__(self, db: psycopg.Connection[Any]) -> None:
        self.db = db
        self.freed: float | None = None
        self.delays: list[float] = []
        db.execute("SELECT morphreg.pool_define('one', 0)")

    @property
    def running(self) -> bool:
        return len(self.delays) < TURNS

    def start(self) -> None:
        waiting = "SELECT waiting FROM morphreg.pool_capacity('one')"
        while self.db.execute(waiting).fetchone() != (WAITING + 1,):
            time.sleep(0.05)
        self.db.execute("SELECT morphreg.pool_define('one', 1)")

    def arrive(self) -> None:
        if self.freed is not None and self.running:
            self.delays.append(1000 * (time.perf_counter() - self.freed))
        if not self.running:
            self.db.execute("SELECT morphreg.pool_define('one', %s)", [WAITING + 1])

    def leave(self) -> None:
        self.freed = time.perf_counter()


def with_threads(relay: Relay, conninfo: str, durable: bool) -> None:
    def task() -> None:
        while relay.running:
            with client.hold("one"):
                relay.arrive()
                time.sleep(WORK)
                relay.leave()

    with morphreg.Client(conninfo, durable=durable) as client:
        threads = [threading.Thread(target=task) for _ in range(WAITING + 1)]
        for thread in threads:
            thread.start()
        relay.start()
        for thread in threads:
            thread.join()


def with_asyncio(relay: Relay, conninfo: str, durable: bool) -> None:
    async def task(client: morphreg.AsyncClient) -> None:
        while relay.running:
            async with client.hold("one"):
                relay.arrive()
                await asyncio.sleep(WORK)
                relay.leave()

    async def main() -> None:
        async with morphreg.AsyncClient(conninfo, durable=durable) as client:
            tasks = [task(client) for _ in range(WAITING + 1)]
            await asyncio.gather(asyncio.to_thread(relay.start), *tasks)

    asyncio.run(main())


def hand_overs(db: psycopg.Connection[Any]) -> Iterator[Figure]:
    for label, race in {"asyncio": with_asyncio, "threads": with_threads}.items():
        for durable in (False, True):
            relay = Relay(db)
            race(relay, db.info.dsn, durable)
            what = f"ms from one block's end to the next one's start: {label}"
            yield what + ", durable" * durable, statistics.median(relay.delays), {"at_most": 20}
            yield "99th percentile", statistics.quantiles(relay.delays, n=100)[-1], {}


def run(_db: psycopg.Connection[Any], _options: Namespace) -> None:
    with servers.cluster({}) as host, servers.connect(host) as db:
        table(f"Python, with {WAITING} tasks waiting", hand_overs(db))
