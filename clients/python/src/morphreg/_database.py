"""The caller's connection, whichever library it belongs to.

Logic is written once, as coroutines. On a blocking connection they never suspend, so `run`
takes them to their end with no event loop.

Statements go straight to the psycopg connection under an ORM, whose log would show tickets.
"""

import inspect
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import TupleRow

from morphreg._driver import Connection, execute

P = ParamSpec("P")
T = TypeVar("T")


def run(steps: Awaitable[T]) -> T:
    """Finish a coroutine that never suspends."""
    try:
        next(steps.__await__())
    except StopIteration as end:
        result: T = end.value
        return result
    raise RuntimeError("a blocking call tried to suspend")


async def call(work: Callable[[T], Any], argument: T, *, blocking: bool) -> Any:
    """Call the user's function, and await what it returns if need be."""
    result = work(argument)
    if not inspect.isawaitable(result):
        return result
    if not blocking:
        return await result
    if inspect.iscoroutine(result):
        result.close()
    raise TypeError("an async function needs morphreg.aio or AsyncClient")


def _is(value: object, module: str, *classes: str) -> bool:
    """isinstance, for a library that need not be installed."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, c) for c in classes))


class Database:
    """A psycopg connection, and the way that its owner nests transactions."""

    def __init__(self, given: Any, driver: Connection, nest: Callable[[], Any] | None) -> None:
        self.given = given
        self.driver = driver
        self.blocking = isinstance(driver, psycopg.Connection)
        self._nest = nest

    @classmethod
    async def of(cls, given: Any, *, blocking: bool) -> Self:
        driver, nest = _unwrap(given) if blocking else await _unwrap_async(given)
        if isinstance(driver, psycopg.Connection if blocking else psycopg.AsyncConnection):
            return cls(given, driver, nest)
        wanted = (
            "a psycopg 3 Connection, or a SQLAlchemy Session or Connection or a Django connection"
            " that uses one (morphreg.aio takes the async kinds)"
            if blocking
            else "a psycopg 3 AsyncConnection, or a SQLAlchemy AsyncSession or AsyncConnection"
            " that uses one"
        )
        found = type(driver)
        raise TypeError(f"expected {wanted}, not {found.__module__}.{found.__qualname__}")

    async def rows(self, sql: str, *params: object) -> list[TupleRow]:
        return await execute(self.driver, sql, params)

    @property
    def idle(self) -> bool:
        return self.driver.info.transaction_status == TransactionStatus.IDLE

    @asynccontextmanager
    async def atomic(self) -> AsyncIterator[None]:
        """A savepoint in the caller's transaction; in autocommit mode, a transaction."""
        async with AsyncExitStack() as stack:

            async def enter(manager: Any) -> None:
                if self.blocking:
                    stack.enter_context(manager)
                else:
                    await stack.enter_async_context(manager)

            if self.idle and not self.driver.autocommit:
                # Begin the caller's transaction, or psycopg would take the commit on itself.
                await self.rows("SELECT")
            is_django = hasattr(self.given, "in_atomic_block")
            if self._nest is None or (self.idle and not is_django):
                await enter(self.driver.transaction())
            if self._nest is not None:
                await enter(self._nest())
                # A Session sets its savepoint only when it is next asked for the connection.
                await self.of(self.given, blocking=self.blocking)
            yield
            # Raises if the ORM knows that the transaction is doomed or over.
            await self.of(self.given, blocking=self.blocking)


def _unwrap(given: Any) -> tuple[Any, Callable[[], Any] | None]:
    if hasattr(given, "in_atomic_block"):
        given.validate_no_broken_transaction()
        given.ensure_connection()
        atomic = sys.modules["django.db.transaction"].atomic
        return given.connection, lambda: atomic(using=given.alias)
    is_session = _is(given, "sqlalchemy.orm", "Session", "scoped_session")
    connection = given.connection() if is_session else given
    if not _is(connection, "sqlalchemy.engine", "Connection"):
        return given, None
    # SQLAlchemy commits only a transaction that it knows of.
    if not connection.in_transaction():
        connection.begin()
    return connection.connection.driver_connection, given.begin_nested


async def _unwrap_async(given: Any) -> tuple[Any, Callable[[], Any] | None]:
    is_session = _is(given, "sqlalchemy.ext.asyncio", "AsyncSession", "async_scoped_session")
    connection = await given.connection() if is_session else given
    if not _is(connection, "sqlalchemy.ext.asyncio", "AsyncConnection"):
        return given, None
    if not connection.in_transaction():
        await connection.begin()
    return (await connection.get_raw_connection()).driver_connection, given.begin_nested


def on_blocking_connection(
    logic: Callable[Concatenate[Database, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @wraps(logic)
    def function(conn: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(logic(run(Database.of(conn, blocking=True)), *args, **kwargs))

    return function


def on_async_connection(
    logic: Callable[Concatenate[Database, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @wraps(logic)
    async def function(conn: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await logic(await Database.of(conn, blocking=False), *args, **kwargs)

    return function
