"""What goes to the server, and what comes back."""

import json
import math
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal
from uuid import UUID

from morphreg._errors import Abandoned, Busy, Error, Failed, InvalidArgument, Mismatch

Id = str | int | UUID

LONGEST = 365_000 * 86_400.0
LONGEST_NAME = 1024


@dataclass(frozen=True)
class Result:
    """A key's answer, and whether an earlier attempt did the work."""

    reply: Any
    replayed: bool


@dataclass(frozen=True)
class Record:
    """A record's place in its chain."""

    seq: int
    hash: str
    prev_hash: str
    created_at: datetime


@dataclass(frozen=True)
class Match:
    """An entry of a ring that a reference may mean."""

    id: str
    name: str | None
    confidence: float
    status: Literal["resolved", "ambiguous"]


class Secret(str):
    """A ticket's text, kept out of reports that print local variables."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "<ticket>"


def id_text(name: str, value: Id) -> str:
    if not isinstance(value, Id):
        raise InvalidArgument(f"{name} must be a str, an int or a UUID")
    return value if isinstance(value, str) else str(value)


def label(name: str, value: str | None) -> str | None:
    """For text that the server would refuse only after it has taken something."""
    if value is None:
        return None
    if not isinstance(value, str) or not value.isprintable():
        raise InvalidArgument(f"{name} must be a str of printable characters")
    if not 0 < len(value.encode()) <= LONGEST_NAME:
        raise InvalidArgument(f"{name} must have 1 to {LONGEST_NAME} bytes")
    return value


def count(name: str, value: int) -> int:
    if not isinstance(value, int) or value < 0:
        raise InvalidArgument(f"{name} must be a whole number, 0 or more")
    return value


def seconds(name: str, value: float, at_least: float = 0) -> float:
    if not isinstance(value, int | float) or math.isnan(value) or value < at_least:
        raise InvalidArgument(f"{name} must be a number of seconds, {at_least:g} or more")
    return min(value, LONGEST)


def interval(name: str, value: float) -> timedelta:
    return timedelta(seconds=seconds(name, value))


def to_json(value: object, *, canonical: bool = False) -> str:
    try:
        return json.dumps(
            value, allow_nan=False, ensure_ascii=False, separators=(",", ":"), sort_keys=canonical
        )
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"the value is not JSON: {error}") from None


def from_json(text: str | None) -> Any:
    return None if text is None else json.loads(text)


def to_text(value: object) -> str | None:
    """Text stays as it is, and any other value becomes JSON that is equal for equal values."""
    return value if value is None or isinstance(value, str) else to_json(value, canonical=True)


def repeat(key: str, outcome: str, reply: str | None, error: str | None) -> Result:
    """What idem_begin's outcome means for a caller who is not to do the work."""
    if outcome == "replay":
        return Result(from_json(reply), replayed=True)
    refusals: dict[str, Error] = {
        "failed": Failed(error or ""),
        "busy": Busy(f"the key {key!r} is in flight"),
        "mismatch": Mismatch(f"the key {key!r} is known with another fingerprint"),
        "abandoned": Abandoned(f"the key {key!r} was abandoned; pass recover= to take it over"),
    }
    raise refusals[outcome]
