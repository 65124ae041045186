"""Calls over a socket, to PostgreSQL and to Redis. Contenders take many short turns."""

import os
import re
import statistics
import subprocess
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import history
import servers
from psycopg.conninfo import make_conninfo
from servers import Connection, output
from workloads import ASYNC, FILL_RINGS, REDIS_SETUP, Workload

CLIENTS = 4
MANY_CLIENTS = 64

# A set of connections can be lucky or unlucky, for as long as it lasts.
TURNS_PER_CONNECTION = 7

# For workloads that touch no disk.
CEILING_TARGET, REDIS_TARGET = 0.9, 1.2

# The tables that keep a steady size only if they are vacuumed. The large ones just grow.
CHURNED = "recipe.ring, recipe.instances, recipe.slots, recipe.heads"


def median_ratio(rounds, over, under):
    """Each round's runs are neighbours in time, so ratios are taken within a round."""
    return statistics.median(each[over] / each[under] for each in rounds)


def median_of(rounds, contender):
    return statistics.median(each[contender] for each in rounds)


def rotated(items, by):
    by %= len(items)
    return items[by:] + items[:by]


def pgbench(
    db: Connection, workload: Workload, contender: str, clients: int, seconds: int
) -> float:
    """Rounds a second, for a script that is beyond load.c. Its variable "started" begins as 0."""
    report = output(
        *("pgbench", "--no-vacuum", "--protocol=prepared", "--file=-", "--define=started=0"),
        *(f"--client={clients}", f"--jobs={CLIENTS}", f"--time={seconds}"),
        *(f"--host={db.info.host}", f"--port={db.info.port}"),
        input=workload.script(contender),
        env=os.environ | {"PGPASSWORD": db.info.password},
    )
    return float(re.findall(r"^tps = ([\d.]+)", report, re.MULTILINE)[0])


@dataclass
class Load:
    """A running load.c, whose clients are connected."""

    process: subprocess.Popen[str]
    outcome: str  # what its rounds must end in, if anything

    def run(self, seconds: float) -> tuple[float, float]:
        """Returns rounds a second, and the 99th percentile of a round in microseconds."""
        print(seconds, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline().rstrip("\n").split(" ", 2)
        if len(answer) != 3 or self.outcome not in ("", answer[2]):
            raise SystemExit(f"this load answered {answer}: {self.process.args}")
        return float(answer[0]), float(answer[1])


@contextmanager
def load(
    options: Namespace,
    server: tuple[str, Any],
    clients: int,
    workload: Workload,
    steps: Sequence[str],
    outcome: str = "",
) -> Iterator[Load]:
    """Yields a load that has warmed up, for longer if it has many backends."""
    ranges = [*workload.ranges().values(), (0, 0), (0, 0)]
    arguments = map(str, (*server, clients, *ranges[0], *ranges[1], *steps))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([options.tools / "load", *arguments], text=True, **pipes) as process:
        started = Load(process, outcome)
        started.run(options.turn * (2 + clients / 8))
        yield started


def postgres_load(
    options: Namespace, db: Connection, clients: int, workload: Workload, contender: str
) -> AbstractContextManager[Load]:
    commit = "off" if contender == ASYNC else "on"
    address = make_conninfo(db.info.dsn, options=f"-c synchronous_commit={commit}")
    steps = workload.steps(contender)
    return load(options, ("postgres", address), clients, workload, steps, workload.outcome)


def redis_command(socket: Path, *words: Any) -> str:
    return str(output("redis-cli", "-e", "-s", socket, *map(str, words))).strip()


def redis_steps(socket: Path, workload: Workload) -> dict[str, Sequence[str]]:
    """A first script gets the two numbers. A second gets the first number and the reply."""
    scripts = [
        f"EVALSHA {redis_command(socket, 'SCRIPT', 'LOAD', script)} 0 $0 ${n}"
        for n, script in enumerate(workload.scripts, 1)
    ]
    return ({"a script": scripts} if scripts else {}) | workload.commands


@dataclass
class Race:
    """A rate and a 99th percentile for each contender, in each turn."""

    workload: Workload
    rates: list[dict[str, float]]
    tails: list[dict[str, float]]
    rivals: dict[str, list[str]]  # the contenders that stand for "Redis" and for "recipe"

    def best(self, name: str) -> str | None:
        """Chosen over all turns: the best of each turn would be chosen for its luck."""
        entered = [who for who in self.rivals.get(name, [name]) if who in self.rates[0]]
        return max(entered, key=lambda who: median_of(self.rates, who), default=None)

    def rate(self, name: str) -> float | None:
        who = self.best(name)
        return median_of(self.rates, who) if who else None

    def over(self, name: str) -> float | None:
        who = self.best(name)
        return median_ratio(self.rates, "morphreg", who) if who else None

    def tail(self, name: str) -> float | None:
        who = self.best(name)
        return median_of(self.tails, who) if who else None


def race(
    options: Namespace, db: Connection, socket: Path, clients: int, workload: Workload, tables: bool
) -> Race:
    redis = redis_steps(socket, workload)
    recipes = list(workload.recipes) if tables else []
    # A recipe can leave work to the background. If that slows a neighbour, it slows morphreg.
    ours = ["ceiling", "morphreg", *recipes, *[ASYNC] * (len(recipes) == 1)]
    result = Race(workload, [], [], {"Redis": list(redis), "recipe": recipes})

    if workload.setup:
        db.execute(workload.setup)
    for first in range(0, options.turns, TURNS_PER_CONNECTION):
        with ExitStack() as stack:
            loads = {
                who: stack.enter_context(load(options, ("redis", socket), clients, workload, steps))
                for who, steps in redis.items()
            } | {
                who: stack.enter_context(postgres_load(options, db, clients, workload, who))
                for who in ours
            }
            for turn in range(first, min(first + TURNS_PER_CONNECTION, options.turns)):
                runs = {}
                for who in reversed(loads) if turn % 2 else loads:
                    if who in (*recipes, ASYNC):
                        db.execute(f"VACUUM (TRUNCATE false) {CHURNED}")
                    runs[who] = loads[who].run(options.turn)
                result.rates.append({who: run[0] for who, run in runs.items()})
                result.tails.append({who: run[1] for who, run in runs.items()})
    return result


def races(
    options: Namespace, workloads: Sequence[Workload], clients: int, tables: bool
) -> Iterator[Race]:
    """Runs them on servers that already have many keys, with or without the recipes."""
    ceiling = options.tools / "ceiling.so"
    settings = {
        "shared_preload_libraries": f"morphreg, {ceiling}",
        "max_connections": 4 * MANY_CLIENTS,
    }
    with history.cluster(options, settings) as db, servers.redis() as socket:
        servers.create_ceiling(db, ceiling)
        db.execute("SELECT morphreg.pool_define('p', %s)", [MANY_CLIENTS])
        db.execute(FILL_RINGS)
        history.get_going(db)
        redis_command(socket, "EVAL", REDIS_SETUP, 0, options.receipts, MANY_CLIENTS)
        for workload in workloads:
            if options.workload in workload.name:
                yield race(options, db, socket, clients, workload.beside(options.receipts), tables)
