"""The time of a call among ten times the entries."""

import in_server
from report import heading, judged, row
from throughput import median_of, median_ratio


def run(db, options):
    heading("Ten times the", "n", "µs a call at n", "× at 10 n, same calls", "× spread over all")
    for label, count, rounds in in_server.growth_costs(db, options.rounds):
        ratios = [judged(median_ratio(rounds, i, 0), at_most=1.3) for i in range(1, len(rounds[0]))]
        row(label, f"{count:,}", judged(median_of(rounds, 0)), *[*ratios, ""][:2])
