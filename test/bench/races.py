"""The tables that the parts throughput and crowd make of their races."""

from collections.abc import Sequence

from report import heading, judged, row
from throughput import CEILING_TARGET, REDIS_TARGET, Race, median_of


def whole(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}"


def ratio(race: Race, rival: str) -> str:
    in_memory = bool(race.workload.scripts)
    targets = {
        "ceiling": CEILING_TARGET * in_memory,
        "Redis": REDIS_TARGET,
        "recipe": race.workload.target,
    }
    over = race.over(rival)
    return "" if over is None else judged(over, targets[rival])


def report_rivals(title: str, races: Sequence[Race]) -> None:
    """Where a column shows the best of several ways, this shows them all."""
    heading(title, "Way", "Rounds a second")
    for race in races:
        for name, ways in race.rivals.items():
            for way in ways if len(ways) > 1 else []:
                row(race.workload.name, f"{name}: {way}", whole(median_of(race.rates, way)))
