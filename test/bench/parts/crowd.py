"""The memory workloads with many clients: the rate, and the slowest rounds."""

from races import ratio, report_rivals, whole
from report import heading, row
from throughput import MANY_CLIENTS, races
from workloads import MEMORY_WORKLOADS

CONTENDERS = ["morphreg", "ceiling", "Redis"]


def run(db, options):
    heading(
        f"Rounds a second, {MANY_CLIENTS} clients",
        *CONTENDERS,
        *(f"÷ {rival}" for rival in CONTENDERS[1:]),
        *(f"p99 µs, {who}" for who in CONTENDERS),
    )
    done = []
    for race in races(options, MEMORY_WORKLOADS, MANY_CLIENTS, tables=False):
        row(
            race.workload.name,
            *(whole(race.rate(who)) for who in CONTENDERS),
            *(ratio(race, rival) for rival in CONTENDERS[1:]),
            *(whole(race.tail(who)) for who in CONTENDERS),
        )
        done.append(race)
    report_rivals(f"Rivals, {MANY_CLIENTS} clients", done)
