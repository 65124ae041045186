#!/usr/bin/env python3
"""Verify a CSV export of morphreg.chain_records, without a server.

docs/chain.md has the export command and the hash format.
Exit status: 0 if every chain is valid, 1 if one is broken, 2 if the file or the
arguments could not be read.
"""

# Auditors may have only Python 3.9.
# ruff: noqa: B905, RUF007, UP017

from __future__ import annotations

import argparse
import codecs
import csv
import hashlib
import io
import itertools
import json
import re
import struct
import sys
import unicodedata
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta, timezone
from typing import NamedTuple, TextIO

VALID, BROKEN, UNREADABLE = 0, 1, 2

ORIGIN = bytes(32)
EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
DELIMITERS = ",;\t|"
NULL_SPELLINGS = ("", "null", "NULL", "\\N")
TIME = re.compile(
    r"(\d{4})-(\d\d)-(\d\d)[T ](\d\d):(\d\d):(\d\d)(?:[.,](\d{1,6})0*)? ?"
    r"(?:Z|UTC|([+-])(\d\d)(?::?(\d\d))?(?::?(\d\d))?)"
)

# Each undoes something that editors and spreadsheets do to text outside ASCII.
REPAIRS: tuple[Callable[[str], str], ...] = (
    lambda text: text.encode("cp1252").decode(),
    lambda text: text.encode("latin-1").decode(),
    lambda text: unicodedata.normalize("NFC", text),
    lambda text: unicodedata.normalize("NFD", text),
)


class UnreadableError(Exception):
    """The file says nothing about the chain, for better or for worse."""


class Record(NamedTuple):
    chain: str
    agent_id: str
    thread_key: str
    seq: int
    thread_id: str | None
    content: str
    created_at: int  # microseconds since 1970
    prev_hash: bytes
    hash: bytes


class Link(NamedTuple):
    """What is kept of a record, so that contents need not fit in memory."""

    seq: int
    prev_hash: bytes
    hash: bytes
    intact: bool
    line: int


class Checkpoint(NamedTuple):
    seq: int
    hash: bytes


class Fault(NamedTuple):
    seq: int
    reason: str


# Cells


def parse_chain(cell: str) -> str:
    if cell not in ("event", "memory"):
        raise ValueError("expected event or memory")
    return cell


def parse_text(cell: str) -> str:
    if not cell.startswith('"'):
        raise ValueError("expected a JSON string; export it with to_json()")
    try:
        text: str = json.loads(cell)
    except json.JSONDecodeError as error:
        raise ValueError(f"not a JSON string from character {error.pos + 1} on") from error
    text.encode()  # refuses lone surrogates
    return text


def parse_optional_text(cell: str) -> str | None:
    return None if cell in NULL_SPELLINGS else parse_text(cell)


def parse_seq(cell: str) -> int:
    # Not 1.2E+06, which a spreadsheet has rounded.
    match = re.fullmatch(r"(-?[0-9]{1,19})([.]0+)?", cell)
    if not match or not -(2**63) <= int(match[1]) < 2**63:
        raise ValueError("expected a whole number, written out in full")
    return int(match[1])


def parse_time(cell: str) -> int:
    match = TIME.fullmatch(cell)
    if not match:
        raise ValueError("expected a time and its zone, as in 2026-01-31T09:30:00.123456Z")
    year, month, day, hour, minute, second = map(int, match.groups()[:6])
    fraction, sign, *zone = match.groups("0")[6:]
    offset = timedelta(hours=int(zone[0]), minutes=int(zone[1]), seconds=int(zone[2]))
    tzinfo = timezone(-offset if sign == "-" else offset)
    time = datetime(year, month, day, hour, minute, second, tzinfo=tzinfo)
    return (time - EPOCH) // timedelta(microseconds=1) + int(fraction.ljust(6, "0"))


def parse_hash(cell: str) -> bytes:
    if not re.fullmatch(r"(\\x)?[0-9a-fA-F]{64}", cell):
        raise ValueError("expected 64 hexadecimal digits")
    return bytes.fromhex(cell[-64:])


# In the order of Record's fields.
PARSERS: dict[str, Callable[[str], object]] = {
    "chain": parse_chain,
    "agent_id": parse_text,
    "thread_key": parse_text,
    "seq": parse_seq,
    "thread_id": parse_optional_text,
    "content": parse_text,
    "created_at": parse_time,
    "prev_hash": parse_hash,
    "hash": parse_hash,
}


# The file


def open_export(path: str) -> TextIO:
    raw = open(sys.stdin.fileno() if path == "-" else path, "rb")  # noqa: SIM115
    utf16 = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(raw, "utf-16" if utf16 else "utf-8-sig", newline="")


def column_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[ -]", "_", cell.strip().lower()) for cell in cells]


def find_header(file: TextIO) -> tuple[int, str, list[str]]:
    """Skip any title lines. Return the header's line, delimiter and names."""
    for line, text in enumerate(file, start=1):
        for delimiter in DELIMITERS:
            reader = csv.reader([text], delimiter=delimiter, skipinitialspace=True)
            names = column_names(next(reader))
            if len(PARSERS.keys() & names) < 2:
                continue
            for name in PARSERS:
                if names.count(name) != 1:
                    raise UnreadableError(f"line {line}: expected one column named {name}")
            return line, delimiter, names
        if re.search("[0-9a-fA-F]{64}", text):
            raise UnreadableError(f"line {line}: a record comes before any header")
    raise UnreadableError("no header; export with (FORMAT csv, HEADER)")


def parse_cell(name: str, cell: str, line: int) -> object:
    try:
        return PARSERS[name](cell.strip())
    except ValueError as error:
        raise UnreadableError(f"line {line}: {name} is {cell[:70]!a}: {error}") from error


def read_records(file: TextIO) -> Iterator[tuple[int, Record]]:
    header_line, delimiter, names = find_header(file)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        line = header_line + reader.line_num
        if not "".join(cells).strip() or column_names(cells) == names:
            continue
        row = dict(zip(names, cells))
        if PARSERS.keys() - row.keys() or "".join(cells[len(names) :]).strip():
            raise UnreadableError(f"line {line}: {len(cells)} columns, not {len(names)}")
        yield line, Record._make(parse_cell(name, row[name], line) for name in PARSERS)


# Chains


def field(text: str | None) -> bytes:
    if text is None:
        return b"\xff\xff\xff\xff"
    return struct.pack(">I", len(text.encode())) + text.encode()


def is_intact(record: Record) -> bool:
    threaded = record.chain == "memory" and record.thread_id is not None
    digest = hashlib.sha256(
        b"morphreg:chain:v1\0"
        + record.prev_hash
        + struct.pack(">qq", record.seq, record.created_at)
        + field(record.chain)
        + field(record.agent_id)
        + field(record.thread_id)
        + hashlib.sha256(record.content.encode()).digest()
    ).digest()
    thread_key = f"t:{record.thread_id}" if threaded else "-"
    return record.hash == digest and record.thread_key == thread_key


def was_reencoded(record: Record) -> bool:
    for repair in REPAIRS:
        try:
            repaired = Record._make(repair(v) if isinstance(v, str) else v for v in record)
        except UnicodeError:
            continue
        if is_intact(repaired):
            return True
    return False


def read_chains(file: TextIO) -> dict[str, list[Link]]:
    """Return each chain's records in seq order, under the chain's printable name."""
    chains: dict[str, list[Link]] = {}
    has_microseconds = False
    for line, record in read_records(file):
        intact = is_intact(record)
        if not intact and was_reencoded(record):
            raise UnreadableError(f"line {line}: the text was re-encoded after the export")
        has_microseconds |= record.created_at % 1000 != 0
        name = f"{record.chain} {json.dumps(record.agent_id)} {json.dumps(record.thread_key)}"
        link = Link(record.seq, record.prev_hash, record.hash, intact, line)
        chains.setdefault(name, []).append(link)

    for link in itertools.chain.from_iterable(chains.values()):
        if not link.intact and not has_microseconds:
            raise UnreadableError(f"line {link.line}: created_at has lost its microseconds")
    for links in chains.values():
        links.sort()
        for first, second in zip(links, links[1:]):
            if first._replace(line=second.line) == second:
                raise UnreadableError(f"line {second.line}: repeats line {first.line}")
    return chains


def find_fault(links: list[Link], checkpoint: Checkpoint) -> Fault | None:
    seq, previous = 0, ORIGIN
    for link in links:
        if link.seq > seq + 1:
            return Fault(seq + 1, "missing")
        if link.seq <= seq or link.prev_hash != previous:
            return Fault(link.seq, "link_mismatch")
        if not link.intact:
            return Fault(link.seq, "hash_mismatch")
        if link.seq == checkpoint.seq and link.hash != checkpoint.hash:
            return Fault(link.seq, "checkpoint_mismatch")
        seq, previous = link.seq, link.hash
    return Fault(checkpoint.seq, "checkpoint_mismatch") if checkpoint.seq > seq else None


def report(chains: dict[str, list[Link]], checkpoint: Checkpoint) -> int:
    status = VALID
    for name, links in sorted(chains.items()) or [("empty export", [])]:
        fault = find_fault(links, checkpoint)
        if fault:
            print(f"{name}: broken at seq {fault.seq}: {fault.reason}")
            status = BROKEN
        elif links:
            print(f"{name}: valid up to {links[-1].seq}:{links[-1].hash.hex()}")
        else:
            print(f"{name}: no records")
    return status


# The command


def parse_checkpoint(text: str) -> Checkpoint:
    match = re.fullmatch(r"([1-9][0-9]{0,18})[:|]([0-9a-fA-F]{64})", text.strip())
    if not match:
        raise argparse.ArgumentTypeError("expected SEQ:HASH, with 64 hexadecimal digits")
    return Checkpoint(int(match[1]), bytes.fromhex(match[2]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="the export, or - for standard input")
    parser.add_argument(
        "--checkpoint",
        metavar="SEQ:HASH",
        type=parse_checkpoint,
        default=Checkpoint(0, ORIGIN),
        help="a head saved earlier, which the file's one chain must still contain",
    )
    arguments = parser.parse_args()
    csv.field_size_limit(2**31 - 1)

    try:
        with open_export(arguments.file) as file:
            chains = read_chains(file)
    except UnicodeError:
        problem = "not UTF-8; export with ENCODING 'UTF8', and save it as UTF-8"
    except (UnreadableError, OSError, csv.Error, MemoryError) as error:
        problem = str(error) or "out of memory"
    else:
        if not arguments.checkpoint.seq or len(chains) <= 1:
            return report(chains, arguments.checkpoint)
        problem = f"a checkpoint is for one chain, but the file has {len(chains)}"
    print(f"cannot check {arguments.file}: {problem}", file=sys.stderr)
    return UNREADABLE


if __name__ == "__main__":
    sys.exit(main())
