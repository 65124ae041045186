"""The time of a call among ten times the entries."""

import statistics
from argparse import Namespace
from dataclasses import replace
from itertools import chain

import history
import in_server
from report import heading, judged, row
from servers import Connection
from throughput import CLIENTS, median_of, median_ratio, postgres_load
from workloads import RING_ADMIT

ACTORS = 400


def admits_over_a_socket(db: Connection, options: Namespace, rings: int, actors: int) -> float:
    """Microseconds from one to the next, each in a transaction of its own."""
    db.execute("SELECT morphreg.reset()")
    db.execute(in_server.FILL_RINGS, [rings])
    variables = f"\\set actor random(1, {actors})\n\\set id random(1, 500)"
    workload = replace(RING_ADMIT, variables=variables)
    with postgres_load(options, db, CLIENTS, workload, "morphreg") as load:
        return 1e6 / statistics.median(load.run(options.turn)[0] for _ in range(in_server.REPEATS))


def run(db: Connection, options: Namespace) -> None:
    heading("Ten times the", "n", "µs a call at n", "× at 10 n, same calls", "× spread over all")
    with history.cluster(options) as used:
        sizes = [(ACTORS, ACTORS), (10 * ACTORS, ACTORS), (10 * ACTORS, 10 * ACTORS)]
        over_a_socket = [
            [admits_over_a_socket(used, options, *size) for size in sizes]
            for _ in range(options.rounds)
        ]
        for label, count, rounds in chain(
            [("actors, over a socket", ACTORS, over_a_socket)],
            in_server.growth_costs(used, options.rounds),
        ):
            ratios = [median_ratio(rounds, i, 0) for i in range(1, len(rounds[0]))]
            cells = [judged(ratio, at_most=1.3) for ratio in ratios]
            row(label, f"{count:,}", judged(median_of(rounds, 0)), *[*cells, ""][:2])
