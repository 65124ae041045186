"""One statement on a psycopg connection, with errors that are typed and hold no ticket."""

from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.rows import TupleRow, tuple_row

from morphreg._errors import Error, InvalidArgument, Unavailable, from_sqlstate
from morphreg._values import Secret

Connection = psycopg.Connection[Any] | psycopg.AsyncConnection[Any]


class _Utf8Loader(Loader):
    def load(self, data: Buffer) -> str:
        return str(data, "utf-8")


def _read_text_as_sent(cursor: psycopg.Cursor[Any] | psycopg.AsyncCursor[Any]) -> None:
    """Under SQL_ASCII psycopg sends text as UTF-8, but would return it as bytes."""
    if cursor.connection.info.encoding == "ascii":
        cursor.adapters.register_loader("text", _Utf8Loader)


async def execute(connection: Connection, sql: str, params: Sequence[object]) -> list[TupleRow]:
    """Never suspends on a blocking connection.

    The cursor is our own, because the connection's may put parameters in the query's text.
    Nothing is prepared, because a pooler may send the next statement to another backend.
    """
    try:
        if isinstance(connection, psycopg.Connection):
            with psycopg.Cursor(connection, row_factory=tuple_row) as cursor:
                _read_text_as_sent(cursor)
                cursor.execute(sql, params or None, prepare=False)
                return cursor.fetchall() if cursor.description else []
        async with psycopg.AsyncCursor(connection, row_factory=tuple_row) as pending:
            _read_text_as_sent(pending)
            await pending.execute(sql, params or None, prepare=False)
            return await pending.fetchall() if pending.description else []
    except UnicodeError as cause:
        error: Error = InvalidArgument(f"the text cannot be encoded: {cause}")
    except psycopg.Error as cause:
        error = _translate(cause, params)
    # Raised out here so that the driver's error, which may quote parameters, is not its context.
    raise error


def _translate(cause: psycopg.Error, params: Sequence[object]) -> Error:
    if cause.sqlstate is None:
        if isinstance(cause, psycopg.OperationalError | psycopg.InterfaceError):
            return Unavailable(str(cause))
        return InvalidArgument(str(cause))
    parts = (cause.diag.message_primary, cause.diag.message_detail, cause.diag.message_hint)
    values = (each for param in params for each in (param if isinstance(param, list) else [param]))
    message = "\n".join(filter(None, parts))
    for value in values:
        if isinstance(value, Secret):
            message = message.replace(value, repr(value))
    if cause.diag.severity_nonlocalized in ("FATAL", "PANIC"):
        return Unavailable(message, cause.sqlstate)
    return from_sqlstate(cause.sqlstate, message)
