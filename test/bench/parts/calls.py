"""The time of a call inside the server."""

import in_server
from report import heading, judged, row


def run(db, options):
    heading("Inside the server", "µs", "µs for the ceiling")
    for label, target, cost, floor in in_server.call_costs(db, options.rounds):
        row(label, judged(cost, at_most=target), judged(floor))
    ratio, rate = in_server.chain_costs(db, options.rounds)
    heading("Chains", "Result")
    row(f"{in_server.APPENDS:,} appends in a statement ÷ plain inserts", judged(ratio, at_most=2))
    row("records verified a second", judged(rate, 500_000, form="{:,.0f}"))
