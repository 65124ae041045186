"""Calls over a socket: pgbench against PostgreSQL, and its like against Redis."""

import os
import re
import statistics
import tempfile
from pathlib import Path

from servers import output
from workloads import MEMORY_WORKLOADS, WORKLOADS

CLIENTS = 4
MANY_CLIENTS = 64


def pgbench(db, workload, contender, clients, seconds):
    """Returns rounds a second, and the 99th percentile of a round in microseconds.

    The variable "started" is 0 until the script sets it."""
    db.execute("VACUUM")
    commit = "off" if contender == "recipe, async" else "on"
    with tempfile.TemporaryDirectory() as home:
        Path(home, "script").write_text(workload.script(contender))
        report = output(
            *("pgbench", "--no-vacuum", "--protocol=prepared", "--file=script"),
            *(f"--client={clients}", f"--jobs={CLIENTS}", f"--time={seconds}"),
            *("--log", "--sampling-rate=0.05", "--define=started=0"),
            *(f"--host={db.info.host}", f"--port={db.info.port}"),
            cwd=home,
            env=os.environ
            | {"PGOPTIONS": f"-c synchronous_commit={commit}", "PGPASSWORD": db.info.password},
        )
        latencies = [
            int(line.split()[2])
            for log in Path(home).glob("pgbench_log.*")
            for line in log.read_text().splitlines()
        ]
    rate = float(re.search(r"^tps = ([\d.]+)", report, re.MULTILINE)[1])
    return rate, statistics.quantiles(latencies, n=100)[98]


def redis_load(options, socket, workload):
    arguments = map(str, (socket, CLIENTS, options.seconds, *workload.redis))
    return float(output(options.tools / "redis_load", *arguments))


def median_ratio(rounds, over, under):
    """Each round's runs are neighbours in time, so ratios are taken within a round."""
    return statistics.median(each[over] / each[under] for each in rounds)


def median_of(rounds, contender):
    return statistics.median(each[contender] for each in rounds)


def rotated(items, by):
    by %= len(items)
    return items[by:] + items[:by]


def compare(db, socket, options):
    """Yields each workload with its rounds: a rate for each contender."""
    for workload in WORKLOADS:
        if options.workload not in workload.name:
            continue
        contenders = ["morphreg", "ceiling", "recipe", "recipe, async"]
        rounds = []
        for number in range(options.rounds):
            rates = {
                contender: pgbench(db, workload, contender, CLIENTS, options.seconds)[0]
                for contender in rotated(contenders, number)
            }
            if workload.redis:
                rates["Redis"] = redis_load(options, socket, workload)
            rounds.append(rates)
        yield workload, rounds


def crowd(db, options):
    """Yields each memory workload with its rounds: (contender, clients) to rate, and p99s."""
    runs = [(who, n) for n in (CLIENTS, MANY_CLIENTS) for who in ("morphreg", "ceiling")]
    for workload in MEMORY_WORKLOADS:
        if options.workload not in workload.name:
            continue
        rates, tails = [], []
        for number in range(options.rounds):
            results = {
                run: pgbench(db, workload, *run, options.seconds) for run in rotated(runs, number)
            }
            rates.append({run: result[0] for run, result in results.items()})
            tails.append({run: result[1] for run, result in results.items()})
        yield workload, rates, tails
