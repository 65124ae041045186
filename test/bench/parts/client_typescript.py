"""How soon freed room reaches the next of 500 tasks that wait in the TypeScript package."""

import json
import os
from statistics import quantiles

import servers
from report import heading, judged, row

TASKS = 500
HAND_OVERS = 200
MOST_MILLISECONDS = 20


def run(_db: object, _options: object) -> None:
    heading(f"Hand-over among {TASKS} tasks, in TypeScript", "Median, ms", "99th percentile")
    with servers.cluster() as host:
        report = servers.output(
            *("test/clients/node/in-package", os.environ["CLIENTS_NODE"]),
            *("npm", "run", "--silent", "bench", "--", str(TASKS), str(HAND_OVERS)),
            env={**os.environ, "PGHOST": host, "PGUSER": "postgres", "PGDATABASE": "postgres"},
        )
    for label, times in json.loads(report).items():
        percentiles = quantiles(times, n=100)
        row(label, judged(percentiles[49], at_most=MOST_MILLISECONDS), judged(percentiles[98]))
