"""The report: Markdown, printed and saved."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

RESULTS = Path(os.environ["MORPHREG_RESULTS"])

# What was measured, its value, and the bounds that it should keep.
Figure = tuple[str, float, dict[str, Any]]
WHOLE = {"form": "{:,.0f}"}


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


def judged(value, at_least=float("-inf"), at_most=float("inf"), form="{:.2f}"):
    nearest = min(max(value, at_least), at_most)
    return form.format(value) + ("" if nearest == value else f" (misses {nearest:g})")


def table(title: str, figures: Iterable[Figure]) -> None:
    heading(title, "Result")
    for label, value, target in figures:
        row(label, judged(value, **target))
