"""What the server says, under one snapshot. Nothing here is believed until checks.py agrees."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from hashlib import sha256
from itertools import count
from typing import Any, NamedTuple

import psycopg
from psycopg import errors, sql

from .errors import BrokenError, UnreadableError
from .record import Chain, Record, to_bytes, to_text
from .state import Position

FIRST_SEQ = -(2**63)

_MICROSECONDS_TO_2000 = 946_684_800_000_000

_POSITION = """
    SELECT pg_catalog.pg_is_in_recovery(), system_identifier, pg_catalog.pg_wal_lsn_diff(
        CASE WHEN pg_catalog.pg_is_in_recovery() THEN pg_catalog.pg_last_wal_replay_lsn()
             ELSE pg_catalog.pg_current_wal_insert_lsn() END, '0/0')
    FROM pg_catalog.pg_control_system()"""

# Text and times travel as bytes, so that no setting and no odd value can change or stop them.
_RECORDS = """
    SELECT seq, convert_to(thread_id, %(encoding)s), convert_to(content, %(encoding)s),
           timestamptz_send(created_at), prev_hash, hash
    FROM {table} WHERE {is_chain} AND seq >= %(seq)s ORDER BY seq LIMIT %(limit)s"""
_HEAD = "SELECT coalesce(max(seq), 0) FROM {table} WHERE {is_chain}"
_ROOT = "SELECT decode(root, 'hex') FROM morphreg.chain_root({chain}, {agent}, {thread}, %(size)s)"
_PATH = """
    SELECT decode(unnest(path), 'hex')
    FROM morphreg.chain_proof({chain}, {agent}, %(seq)s, {thread}, %(size)s)"""


class Row(NamedTuple):
    record: Record
    hash: bytes  # as stored


class Server:
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection = connection
        self._cursors = count()
        is_ascii = connection.info.parameter_status("server_encoding") == "SQL_ASCII"
        self._encoding = "SQL_ASCII" if is_ascii else "UTF8"

        # Read before the snapshot, which therefore has all that was replayed by then.
        self.is_standby, self.start = self.position()
        connection.commit()
        connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        connection.execute("SET LOCAL search_path = pg_catalog")
        connection.execute("SET LOCAL row_security = off")  # an error, not a shorter chain

    def position(self) -> tuple[bool, Position]:
        """Whether this is a standby, and how far its WAL has come by now."""
        [(is_standby, system, lsn)] = self._connection.execute(_POSITION)
        return is_standby, Position(system, int(lsn))

    def _query(
        self, template: str, chain: Chain, **numbers: int | None
    ) -> tuple[sql.Composed, dict[str, object]]:
        names = {
            "chain": chain.name,
            "agent": chain.agent_id,
            "thread": chain.thread_id,
            "key": chain.thread_key,
        }
        texts = {
            name: sql.SQL("convert_from({}, %(encoding)s)").format(sql.Placeholder(name))
            for name in names
        }
        table = "tracked_records" if chain.name.startswith("table:") else "chain_records"
        is_chain = sql.SQL("chain = {chain} AND agent_id = {agent} AND thread_key = {key}")
        query = sql.SQL(template).format(
            table=sql.Identifier("morphreg", table), is_chain=is_chain.format(**texts), **texts
        )
        values = {name: None if text is None else to_bytes(text) for name, text in names.items()}
        return query, {**values, **numbers, "encoding": self._encoding}

    def head(self, chain: Chain) -> int:
        [(seq,)] = self._connection.execute(*self._query(_HEAD, chain))
        return int(seq)

    def rows(
        self, chain: Chain, start: int = FIRST_SEQ, limit: int | None = None
    ) -> Generator[Row, None, None]:
        """The records from start on, a hundred in memory at a time."""
        with self._connection.cursor(f"records_{next(self._cursors)}", binary=True) as cursor:
            cursor.execute(*self._query(_RECORDS, chain, seq=start, limit=limit))
            for seq, thread_id, content, created_at, prev_hash, stored_hash in cursor:
                if None in (content, created_at, prev_hash, stored_hash):
                    raise BrokenError(chain, seq, "hash_mismatch")
                record = Record(
                    chain.name,
                    chain.agent_id,
                    None if thread_id is None else to_text(thread_id),
                    seq,
                    int.from_bytes(created_at, "big", signed=True) + _MICROSECONDS_TO_2000,
                    prev_hash,
                    to_text(content),
                    sha256(content).digest(),
                )
                yield Row(record, stored_hash)

    def first_row(self, chain: Chain, start: int = FIRST_SEQ) -> Row | None:
        rows = list(self.rows(chain, start, limit=1))
        return rows[0] if rows else None

    def _hashes(self, template: str, chain: Chain, seq: int, size: int) -> list[bytes]:
        try:
            cursor = self._connection.execute(*self._query(template, chain, seq=seq, size=size))
        except (errors.DataCorrupted, errors.InvalidParameterValue) as error:
            # Callers ask only about records that they have seen.
            raise BrokenError(chain, seq, "tree_mismatch", _message(error)) from error
        return [value or b"" for (value,) in cursor]

    def root(self, chain: Chain, size: int) -> bytes:
        return b"".join(self._hashes(_ROOT, chain, size, size))

    def path(self, chain: Chain, seq: int, size: int) -> list[bytes]:
        return self._hashes(_PATH, chain, seq, size)


def _message(error: psycopg.Error) -> str:
    """The server's words may not move the cursor or pass for a line of ours."""
    words = " ".join((error.diag.message_primary or str(error)).split())
    return "".join(each if each.isprintable() else "?" for each in words)


@contextmanager
def connect(dsn: str) -> Iterator[Server]:
    try:
        psycopg.conninfo.conninfo_to_dict(dsn)
    except psycopg.Error:
        # libpq's message would quote the string, password and all.
        raise UnreadableError("--dsn is neither KEY=VALUE pairs nor a postgresql:// URL") from None

    try:
        with psycopg.connect(
            dsn,
            client_encoding="UTF8",
            fallback_application_name="morphreg",
            prepare_threshold=None,
        ) as connection:
            yield Server(connection)
    except psycopg.Error as error:
        hint = ""
        if isinstance(error, errors.InsufficientPrivilege):
            hint = "; the role needs the level auditor, and must see every row"
        elif isinstance(error, errors.UndefinedTable | errors.UndefinedFunction):
            hint = "; the database needs morphreg 0.2.0 or later"
        raise UnreadableError(f"cannot read the chain: {_message(error)}{hint}") from error
