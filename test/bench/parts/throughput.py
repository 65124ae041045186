"""Each workload over a socket, against tables, Redis and do-nothing functions."""

import chart
from races import ratio, report_rivals, whole
from report import RESULTS, heading, row
from throughput import CLIENTS, races
from workloads import ASYNC, WORKLOADS

CONTENDERS = ["morphreg", "ceiling", "Redis", "recipe", ASYNC]
RIVALS = ["ceiling", "Redis", "recipe"]


def run(db, options):
    title = f"Rounds a second, {CLIENTS} clients"
    heading(title, *CONTENDERS, *(f"÷ {rival}" for rival in RIVALS))
    done = []
    for race in races(options, WORKLOADS, CLIENTS, tables=True):
        rates = [whole(race.rate(who)) for who in CONTENDERS]
        row(race.workload.name, *rates, *(ratio(race, rival) for rival in RIVALS))
        done.append(race)
    report_rivals(f"Rivals, {CLIENTS} clients", done)

    groups = {
        race.workload.name.replace("`", ""): {
            who: race.rate(who) for who in CONTENDERS if race.best(who)
        }
        for race in done
    }
    if groups:
        (RESULTS / "performance.svg").write_text(chart.draw(title, groups))
