"""The time of a call among ten times the entries."""

import history
import in_server
from report import heading, judged, row
from throughput import median_of, median_ratio


def run(db, options):
    heading("Ten times the", "n", "µs a call at n", "× at 10 n, same calls", "× spread over all")
    with history.cluster(options) as used:
        for label, count, rounds in in_server.growth_costs(used, options.rounds):
            ratios = [median_ratio(rounds, i, 0) for i in range(1, len(rounds[0]))]
            cells = [judged(ratio, at_most=1.3) for ratio in ratios]
            row(label, f"{count:,}", judged(median_of(rounds, 0)), *[*cells, ""][:2])
