"""A new key's cost inside the server, beside a million receipts and beside none."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import history
import servers
from in_server import seconds
from parts.instructions import CALLGRIND, SETTINGS, mark
from report import heading, judged, row
from servers import Connection
from throughput import median_of, median_ratio

KEYS = 2000
MOST = 1.15

# Non-durable keys expire at once, so that memory never fills and each run pays for its own.
KINDS = {"non-durable": "durable => false, ttl => '1us'", "durable": "durable => true"}
NEW_KEYS = f"""SELECT count(morphreg.idem_complete(ticket, '1'))
               FROM (SELECT (random() * 4e18)::bigint::text FROM generate_series(1, {KEYS}))
                    AS new (key), morphreg.idem_begin(key, {{}})"""

Measure = Callable[[Connection, str], float]


def microseconds(db: Connection, query: str) -> float:
    return seconds(db, query) * 1e6


def instructions(db: Connection, query: str) -> float:
    mark(db)
    db.execute(query)
    return servers.instructions_in(mark(db))


@contextmanager
def unused_database(db: Connection) -> Iterator[Connection]:
    db.execute("CREATE DATABASE unused")
    with servers.connect(db.info.host, "unused") as other:
        other.execute("CREATE EXTENSION morphreg")
        yield other


def compare(used: Connection, measure: Measure, turns: int, unit: str, form: str) -> None:
    with unused_database(used) as unused:
        sides = {"none": unused, "many": used}
        for kind, arguments in KINDS.items():
            pairs = []
            for turn in range(1 + turns):
                if kind == "durable":
                    unused.execute("TRUNCATE morphreg.idem_receipts")
                history.settle(unused)
                order = reversed(sides) if turn % 2 else sides
                query = NEW_KEYS.format(arguments)
                pairs.append({side: measure(sides[side], query) / KEYS for side in order})
            del pairs[0]  # the warm-up
            row(
                f"{kind}, {unit}",
                *(form.format(median_of(pairs, side)) for side in sides),
                judged(median_ratio(pairs, "many", "none"), at_most=MOST),
            )


def run(db: Connection, options: Namespace) -> None:
    heading("A new key, begun and completed", "Beside none", f"Beside {options.receipts:,}", "×")
    # Waiting for the disk would hide the difference.
    with history.cluster(options, {"fsync": "off"}) as used:
        history.get_going(used)
        compare(used, microseconds, options.turns, "µs", "{:.2f}")
    with history.cluster(options, SETTINGS, wrapper=CALLGRIND) as used:
        compare(used, instructions, 1, "instructions", "{:,.0f}")
