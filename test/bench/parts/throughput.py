"""Each workload over a socket, against tables, Redis and do-nothing functions."""

import chart
import servers
from report import RESULTS, heading, judged, row
from throughput import CLIENTS, compare, median_of, median_ratio

CEILING_TARGET = 0.85


def run(db, options):
    contenders = ["morphreg", "ceiling", "Redis", "recipe", "recipe, async"]
    heading("Rounds a second", *contenders, "÷ ceiling", "÷ Redis", "÷ recipe")
    groups = {}
    with servers.redis() as socket:
        for workload, rounds in compare(db, socket, options):
            rates = groups[workload.name] = {who: median_of(rounds, who) for who in rounds[0]}
            over = {who: median_ratio(rounds, "morphreg", who) for who in rates}
            row(
                workload.name,
                *(f"{rates[who]:,.0f}" if who in rates else "" for who in contenders),
                judged(over["ceiling"], CEILING_TARGET if workload.redis else 0),
                judged(over["Redis"], int(workload.name == "ring admit")) if workload.redis else "",
                judged(over["recipe"], workload.target),
            )
    title = f"Rounds a second, {CLIENTS} clients"
    (RESULTS / "performance.svg").write_text(chart.draw(title, groups))
