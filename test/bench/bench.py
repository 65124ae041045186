"""Measures morphreg against tables, Redis and do-nothing functions; prints Markdown."""

import argparse
import os
from pathlib import Path

import chart
import in_server
import servers
from throughput import CLIENTS, MANY_CLIENTS, compare, crowd, median_of, median_ratio

RESULTS = Path(os.environ["MORPHREG_RESULTS"])
CEILING_TARGET = 0.85


def emit(line=""):
    print(line, flush=True)
    with open(RESULTS / "report.md", "a") as report:
        print(line, file=report)


def row(*cells):
    emit("| " + " | ".join(cells) + " |")


def heading(*columns):
    emit()
    row(*columns)
    row("---", *["--:"] * (len(columns) - 1))


def judged(value, at_least=0, at_most=float("inf"), form="{:.2f}"):
    missed = "" if at_least <= value <= at_most else f" (misses {at_least or at_most:g})"
    return form.format(value) + missed


def report_throughput(db, options):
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


def report_crowd(db, options):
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


def report_calls(db, options):
    heading("Inside the server", "µs", "µs for the ceiling")
    for label, target, cost, floor in in_server.call_costs(db, options.rounds):
        row(label, judged(cost, at_most=target), judged(floor))
    ratio, rate = in_server.chain_costs(db, options.rounds)
    heading("Chains", "Result")
    row(f"{in_server.APPENDS:,} appends in a statement ÷ plain inserts", judged(ratio, at_most=2))
    row("records verified a second", judged(rate, 500_000, form="{:,.0f}"))


def report_growth(db, options):
    heading("Ten times the", "n", "µs a call at n", "× at 10 n, same calls", "× spread over all")
    for label, count, rounds in in_server.growth_costs(db, options.rounds):
        ratios = [judged(median_ratio(rounds, i, 0), at_most=1.3) for i in range(1, len(rounds[0]))]
        row(label, f"{count:,}", judged(median_of(rounds, 0)), *[*ratios, ""][:2])


def report_footprint(db, options):
    heading("One entry", "Bytes of shared memory", "WAL bytes", "Transaction ids")
    for label, size, wal, xids in in_server.footprints(db):
        row(label, f"{size:,.0f}", f"{wal}", f"{xids}")
    without, loaded = map(servers.instructions_per_transaction, ("", "morphreg"))
    heading("A transaction of `SELECT 1`", "Not loaded", "Loaded", "% more")
    more = judged((loaded / without - 1) * 100, at_most=1)
    row("instructions", f"{without:,.0f}", f"{loaded:,.0f}", more)


PARTS = {
    "footprint": report_footprint,
    "calls": report_calls,
    "growth": report_growth,
    "throughput": report_throughput,
    "crowd": report_crowd,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--seconds", type=int, default=2, help="length of one run")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each contender")
    parser.add_argument("--part", action="append", choices=PARTS, help="run only these")
    parser.add_argument("--workload", default="", help="only those with this in their name")
    options = parser.parse_args()

    with servers.postgres(options.tools) as db:
        (version,) = db.execute("SHOW server_version").fetchone()
        emit(f"PostgreSQL {version}, {os.cpu_count()} cores; medians of {options.rounds} runs.")
        db.execute("SELECT morphreg.pool_define('p', %s)", [MANY_CLIENTS])
        for part in options.part or PARTS:
            db.execute("SELECT morphreg.reset()")
            PARTS[part](db, options)


if __name__ == "__main__":
    main()
