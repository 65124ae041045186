"""What many clients do to the rate and to the slowest calls."""

from report import heading, judged, row
from throughput import CLIENTS, MANY_CLIENTS, crowd, median_of, median_ratio


def run(db, options):
    counts = (CLIENTS, MANY_CLIENTS)
    heading(
        "Many clients",
        *(f"÷ ceiling at {n}" for n in counts),
        f"{MANY_CLIENTS} ÷ {CLIENTS}",
        *(f"p99 µs at {n} (ceiling)" for n in counts),
    )
    for workload, rates, tails in crowd(db, options):
        few, many = (median_ratio(rates, ("morphreg", n), ("ceiling", n)) for n in counts)
        p99 = {run: f"{median_of(tails, run):,.0f}" for run in tails[0]}
        row(
            *(workload.name, judged(few), judged(many), judged(many / few, 0.8)),
            *(f"{p99['morphreg', n]} ({p99['ceiling', n]})" for n in counts),
        )
