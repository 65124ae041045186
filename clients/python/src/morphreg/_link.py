"""One of a client's own connections: opened when needed, and replaced when it breaks or hangs."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from psycopg.rows import TupleRow

from morphreg._driver import execute
from morphreg._errors import InvalidArgument, ReadOnly, Unavailable

log = logging.getLogger("morphreg")

# Tasks share a link, so none may wait long for a lock on it. This is evaluated first.
IMPATIENTLY = " WHERE (SELECT pg_catalog.set_config('lock_timeout', '100ms', true)) IS NOT NULL"

LONGEST_BACKOFF = 0.5

Host = dict[str, Any]


def split_hosts(conninfo: str) -> list[Host]:
    """Connection parameters for each host.

    Left to itself, psycopg 3.1 never gets past a host that hangs, and later versions wait for
    that host first at every connection.
    """
    try:
        params: Host = {**conninfo_to_dict(conninfo), "client_encoding": "UTF8"}
    except psycopg.Error:
        # The driver's message would quote a part of it, which may be the password.
        raise InvalidArgument("the connection string is malformed") from None
    params.setdefault("fallback_application_name", "morphreg")
    if params.get("service") or os.environ.get("PGSERVICE"):
        return [params]
    lists = {
        name: str(value).split(",")
        for name in ("host", "hostaddr", "port")
        if (value := params.get(name, os.environ.get(f"PG{name.upper()}")))
    }
    count = max(map(len, lists.values()), default=1)
    if len(lists.get("port", ())) == 1:
        lists["port"] *= count
    if any(len(values) != count for values in lists.values()):
        raise InvalidArgument("the connection string has unequal numbers of hosts and ports")
    return [params | {name: values[n] for name, values in lists.items()} for n in range(count)]


class Link:
    """Serves one coroutine at a time. `hosts` is shared with the other links, best first."""

    def __init__(self, name: str, hosts: list[Host], timeout: float) -> None:
        self.timeout = timeout
        self.trouble = ""  # why the connection is down, if it failed
        self._name = name
        self._hosts = hosts
        self._host = hosts[0]
        self._connection: psycopg.AsyncConnection[Any] | None = None
        self._turn = asyncio.Lock()
        self._failures = 0
        self._retired = False

    @asynccontextmanager
    async def use(
        self, timeout: float | None = None, check: Callable[[], None] = lambda: None
    ) -> AsyncIterator[None]:
        """Have the connection for `timeout`, unless `check` raises once it is our turn.

        Raises Unavailable if the connection cannot be made, breaks, hangs or is not to a primary.
        What was sent may then have taken effect or not.
        """
        async with self._turn:
            await self._may_go_on(check)
            try:
                if self._connection is None:
                    await self._connect(timeout or self.timeout)
                    await self._may_go_on(check)
                with self._cut_after(timeout or self.timeout):
                    try:
                        yield
                    finally:
                        await self._leave_transaction()
            except (Unavailable, ReadOnly) as error:
                self._failures += 1
                if self.trouble != str(error) and not self._retired:
                    self.trouble = str(error)
                    log.warning("the connection for %s failed: %s", self._name, error)
                self.close()
                raise Unavailable(str(error), error.sqlstate) from None
            finally:
                if self._connection is not None:
                    self._failures, self.trouble = 0, ""

    async def rows(self, sql: str, *params: object) -> list[TupleRow]:
        if self._connection is None:
            raise Unavailable("the connection is closed")
        return await execute(self._connection, sql, params)

    async def begin(self, *, durable: bool) -> None:
        # If we are cut off in mid-transaction, the server must not keep what we took.
        await self.rows(
            "BEGIN ISOLATION LEVEL READ COMMITTED;"
            f"SET LOCAL idle_in_transaction_session_timeout = {round(self.timeout * 1000)}"
            + ("; SET LOCAL morphreg.durable_leases = on" if durable else "")
        )

    def close(self) -> None:
        if self._connection is not None:
            self._connection.pgconn.finish()
            self._connection = None

    async def _may_go_on(self, check: Callable[[], None]) -> None:
        if self._retired:
            await asyncio.Future()  # until it is cancelled
        check()

    async def _leave_transaction(self) -> None:
        status = self._connection and self._connection.pgconn.transaction_status
        if status in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
            await self.rows("ROLLBACK")
        elif status != TransactionStatus.IDLE:
            self.close()

    async def _connect(self, timeout: float) -> None:
        if self._failures > 1:
            await asyncio.sleep(min(0.02 * self._failures, LONGEST_BACKOFF))
        reasons = []
        for host in self._hosts.copy():
            self._host = host
            try:
                async with asyncio.timeout(timeout):
                    self._connection = await psycopg.AsyncConnection.connect(
                        autocommit=True, prepare_threshold=None, **host
                    )
                # Not target_session_attrs: a pooler answers that from what it once saw.
                with self._cut_after(timeout):
                    if await self.rows("SHOW transaction_read_only") == [("off",)]:
                        return
                reasons.append("the server is read-only")
            except (psycopg.Error, OSError, Unavailable) as error:
                reasons.append(str(error).strip() or "the server did not answer in time")
            self.close()
            self._try_others_first()
        raise Unavailable("; ".join(sorted(reasons)))

    def _try_others_first(self) -> None:
        self._hosts.remove(self._host)
        self._hosts.append(self._host)

    @contextmanager
    def _cut_after(self, timeout: float) -> Iterator[None]:
        """Shut the socket down, which fails the call. To cancel it would need the server."""
        was_cut = False

        def cut() -> None:
            nonlocal was_cut
            was_cut = True
            self._try_others_first()
            self._cut()

        timer = asyncio.get_running_loop().call_later(timeout, cut)
        try:
            yield
        except Unavailable:
            if was_cut:
                raise Unavailable("the server did not answer in time") from None
            raise
        finally:
            timer.cancel()

    def retire(self) -> None:
        """Fail the call that is under way, and hold up all later ones."""
        self._retired = True
        self._cut()

    def _cut(self) -> None:
        if self._connection is not None:
            with (
                suppress(OSError, psycopg.Error),
                socket.socket(fileno=socket.dup(self._connection.pgconn.socket)) as duplicate,
            ):
                duplicate.shutdown(socket.SHUT_RDWR)
