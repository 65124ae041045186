"""The report: Markdown, printed and saved."""

import os
from pathlib import Path

RESULTS = Path(os.environ["MORPHREG_RESULTS"])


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
