"""Chains' names and records' hashes, as in docs/chain-formats.md."""

import json
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

from .tree import HASH_BYTES

NO_RECORD = bytes(HASH_BYTES)  # what the first record links to


def to_bytes(text: str) -> bytes:
    """A SQL_ASCII database can hold bytes that are not UTF-8, and its hashes cover them."""
    return text.encode(errors="surrogateescape")


def to_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


@dataclass(frozen=True)
class Chain:
    name: str
    agent_id: str
    thread_id: str | None = None

    @classmethod
    def named(cls, name: str, agent_id: str, thread_id: str | None) -> "Chain":
        """The chain that SQL's functions mean by these arguments."""
        if name.lower() in ("event", "memory"):
            name = name.lower()
        elif "." not in name:
            raise ValueError(f"the chain {name!a} is not event, memory or a name with a dot")
        return cls(name, agent_id, None if name == "event" else thread_id)

    @property
    def thread_key(self) -> str:
        return "-" if self.thread_id is None else f"t:{self.thread_id}"

    def __str__(self) -> str:
        return " ".join(map(json.dumps, (self.name, self.agent_id, self.thread_key)))


LOG = Chain("morphreg.log", "-")


def _field(text: str | None) -> bytes:
    if text is None:
        return b"\xff\xff\xff\xff"
    data = to_bytes(text)
    return len(data).to_bytes(4, "big") + data


class Record(NamedTuple):
    chain: str
    agent_id: str
    thread_id: str | None
    seq: int
    created_at: int  # microseconds since 1970
    prev_hash: bytes
    content: str | None  # None if only its digest is known
    digest: bytes

    def home(self) -> Chain:
        return Chain.named(self.chain, self.agent_id, self.thread_id)

    def hash(self) -> bytes:
        return sha256(
            b"morphreg:chain:v1\0"
            + self.prev_hash
            + self.seq.to_bytes(8, "big", signed=True)
            + (self.created_at % 2**64).to_bytes(8, "big")
            + _field(self.chain)
            + _field(self.agent_id)
            + _field(self.thread_id)
            + self.digest
        ).digest()
