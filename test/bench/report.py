"""The report: Markdown, printed and saved. Verdicts on targets are kept out of it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

RESULTS = Path(os.environ["MORPHREG_RESULTS"])

# What was measured, its value, and the bounds that it should keep.
Figure = tuple[str, float, dict[str, Any]]
WHOLE = {"form": "{:,.0f}"}


@dataclass
class Verdict:
    text: str  # the figure, as the report has it
    met: bool
    detail: str
    subject: str = ""  # known once the figure is in a row


verdicts: list[Verdict] = []
columns: list[str] = []  # of the latest table
labels: list[str] = []  # of its rows


def unplaced() -> list[Verdict]:
    return [verdict for verdict in verdicts if not verdict.subject]


def emit(line=""):
    for verdict in unplaced():
        verdict.subject = line
    print(line, flush=True)
    with open(RESULTS / "report.md", "a") as report:
        print(line, file=report)


def row(*cells):
    # A label such as "÷ ceiling" continues an earlier one.
    labels.append(cells[0])
    label = cells[0]
    if label.startswith("÷"):
        label = f"{next((each for each in reversed(labels) if each[0] != '÷'), '')} {label}"
    for verdict in unplaced():
        names = [name for name, cell in zip(columns, cells, strict=False) if cell is verdict.text]
        parts = [*columns[:1], label, *(names[:1] if len(columns) > 2 else [])]
        verdict.subject = " / ".join(parts)
    emit("| " + " | ".join(cells) + " |")


def heading(*names):
    emit()
    row(*names)
    row("---", *["--:"] * (len(names) - 1))
    columns[:], labels[:] = names, []


def judged(value, at_least=float("-inf"), at_most=float("inf"), form="{:.2f}"):
    """Formats a figure for the next row, and notes whether it keeps its bounds. 0 is no bound."""
    text = form.format(value)
    bounds = [f"at least {at_least:g}"] * (at_least > 0)
    bounds += [f"at most {at_most:g}"] * (at_most < float("inf"))
    if bounds:
        detail = f"{value:,.3f}, {' and '.join(bounds)}"
        verdicts.append(Verdict(text, at_least <= value <= at_most, detail))
    return text


def print_verdicts() -> None:
    for title, met in (("Targets met", True), ("Targets missed", False)):
        chosen = [verdict for verdict in verdicts if verdict.met == met]
        print(f"\n{title}: {len(chosen)}")
        for verdict in chosen:
            print(f"- {verdict.subject}: {verdict.detail}")


def table(title: str, figures: Iterable[Figure]) -> None:
    heading(title, "Result")
    for label, value, target in figures:
        row(label, judged(value, **target))
