"""Judging a chain from its records. Every hash is computed here, not taken from the server."""

import json
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cached_property
from typing import NamedTuple

from .checkpoint import Checkpoint
from .errors import BrokenError, UnreadableError
from .proof import Proof
from .record import LOG, NO_RECORD, Chain, Record
from .server import FIRST_SEQ, Row, Server
from .state import Position
from .tree import HASH_BYTES, Tree


class Erasures(NamedTuple):
    """By record hash, since the log does not name a tracked table's agent."""

    digests: dict[bytes, bytes]  # of redacted content
    peaks: dict[tuple[int, bytes], bytes]  # of the tree up to the last record of a prune


class Finding(NamedTuple):
    size: int
    root: bytes
    first_read: int
    redacted: int
    pruned: int


class Audit:
    """One chain, as one snapshot shows it."""

    def __init__(self, server: Server, chain: Chain) -> None:
        self._server = server
        self._chain = chain

    @cached_property
    def _erasures(self) -> Erasures:
        found = Erasures({}, {})
        if self._chain == LOG:
            return found
        for record, _ in Audit(self._server, LOG)._linked(FIRST_SEQ, 0, NO_RECORD):
            # Whoever can write the table can put anything in the log.
            with suppress(ValueError, KeyError, TypeError, RecursionError):
                entry = json.loads(record.content or "")
                if entry["chain"] != self._chain.name:
                    continue
                record_hash = bytes.fromhex(entry["hash"])
                if entry["op"] == "redact" and len(entry["digest"]) == 2 * HASH_BYTES:
                    found.digests[record_hash] = bytes.fromhex(entry["digest"])
                elif entry["op"] == "prune":
                    found.peaks[entry["seq"], record_hash] = bytes.fromhex(entry["peaks"])
        return found

    def _intact(self, row: Row) -> Record:
        """The row's record, if it fits its hash as it is or as the log says that it was."""
        record = row.record
        if record.home() == self._chain and len(record.prev_hash) == HASH_BYTES:
            if record.hash() == row.hash:
                return record
            if not record.content and (digest := self._erasures.digests.get(row.hash)):
                record = record._replace(content=None, digest=digest)
                if record.hash() == row.hash:
                    return record
        raise BrokenError(self._chain, record.seq, "hash_mismatch")

    def _linked(self, start: int, seq: int, previous: bytes) -> Iterator[Row]:
        """The rows from start on, which must follow the record seq, whose hash is previous."""
        with closing(self._server.rows(self._chain, start)) as rows:
            for row in rows:
                seq += 1
                if row.record.seq > seq:
                    raise BrokenError(self._chain, seq, "missing")
                if row.record.seq < seq or row.record.prev_hash != previous:
                    raise BrokenError(self._chain, row.record.seq, "link_mismatch")
                yield Row(self._intact(row), row.hash)
                previous = row.hash

    def _tree(self, size: int, peaks: list[bytes]) -> Tree:
        try:
            return Tree(size, peaks)
        except ValueError:
            raise BrokenError(self._chain, size, "tree_mismatch") from None

    def _pruned(self) -> tuple[Tree, bytes]:
        """The tree of the records that a logged prune took, and the hash of the last."""
        first = self._server.first_row(self._chain)
        if first and first.record.seq > 1:
            size, previous = first.record.seq - 1, first.record.prev_hash
            if joined := self._erasures.peaks.get((size, previous)):
                peaks = [joined[i : i + HASH_BYTES] for i in range(0, len(joined), HASH_BYTES)]
                return self._tree(size, peaks), previous
        return Tree(), NO_RECORD

    def _before(self, seq: int) -> tuple[Tree, bytes] | None:
        """The tree before a record, and the hash that it links to. None if it is not there."""
        row = self._server.first_row(self._chain, seq)
        if row is None or row.record.seq != seq:
            return None
        # The path of a tree's last leaf is the peaks of the tree without it.
        peaks = self._server.path(self._chain, seq, seq)[::-1]
        return self._tree(seq - 1, peaks), row.record.prev_hash

    def _require_size(self, size: int, last: Checkpoint, signed_at: Position | None) -> None:
        if size >= last.size:
            return
        counts = f"the chain ends at {size}, and the checkpoint at {last.size}"
        here = self._server.start
        if self._server.is_standby:
            if signed_at is None or signed_at.system != here.system:
                raise UnreadableError(
                    f"{self._chain}: this standby is behind, or the chain was cut off: {counts}; "
                    "ask the primary"
                )
            if here.lsn <= signed_at.lsn:
                raise UnreadableError(
                    f"{self._chain}: this standby is behind: {counts}; try again later"
                )
        raise BrokenError(self._chain, last.size, "checkpoint_mismatch", f"cut off: {counts}")

    def extend(
        self, last: Checkpoint | None, signed_at: Position | None, new_only: bool
    ) -> Finding:
        """Grow the tree to the chain's head, by way of the last checkpoint.

        The peaks that it starts from are the server's word, until they lead to the signed root.
        """
        resumed = self._before(last.size) if last and new_only else None
        tree, previous = resumed or self._pruned()
        skipped, redacted = tree.size, 0
        if last and last.size < skipped:
            detail = f"records up to {skipped} were pruned before they were witnessed"
            raise BrokenError(self._chain, last.size, "checkpoint_pruned", detail)

        def compare() -> None:
            if last and tree.size == last.size and tree.root() != last.root:
                detail = "the records up to here are not those that were signed"
                raise BrokenError(self._chain, last.size, "checkpoint_mismatch", detail)

        compare()
        for row in self._linked(skipped + 1 if resumed else FIRST_SEQ, skipped, previous):
            tree.append(row.hash)
            redacted += row.record.content is None
            compare()

        if last:
            self._require_size(tree.size, last, signed_at)
        if tree.size == 0:
            raise UnreadableError(f"{self._chain}: no records; check the names and the database")
        # Otherwise the server could prove nothing against the new checkpoint.
        if self._server.root(self._chain, tree.size) != tree.root():
            raise BrokenError(self._chain, tree.size, "tree_mismatch")
        return Finding(tree.size, tree.root(), skipped + 1, redacted, 0 if resumed else skipped)

    def prove(self, seq: int, checkpoint: Checkpoint, signed_at: Position | None) -> Proof:
        if seq > checkpoint.size:
            raise UnreadableError(
                f"{self._chain}: the checkpoint ends at seq {checkpoint.size}; witness it again"
            )
        self._require_size(self._server.head(self._chain), checkpoint, signed_at)
        row = self._server.first_row(self._chain, seq)
        if row is None or row.record.seq != seq:
            if seq <= self._pruned()[0].size:
                raise UnreadableError(f"{self._chain}: seq {seq} was pruned")
            raise BrokenError(self._chain, seq, "missing")

        record = self._intact(row)
        proof = Proof(record, self._server.path(self._chain, seq, checkpoint.size), checkpoint)
        if not proof.holds():
            detail = f"seq {seq} is not under the signed root"
            raise BrokenError(self._chain, checkpoint.size, "checkpoint_mismatch", detail)
        return proof
