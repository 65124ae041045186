"""The client's thread. Its event loop runs no code of the user's, so no task can stall it."""

import asyncio
import selectors
import socket
import threading
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from psycopg.rows import TupleRow

from morphreg._claim import Claim, Ticket, Unwanted
from morphreg._errors import Busy, Closed, Conflict, Error, Timeout, Unavailable
from morphreg._keeper import RETRY, Keeper
from morphreg._link import IMPATIENTLY, Host, Link, log

T = TypeVar("T")

Procedure = Callable[["Engine", Claim], Coroutine[Any, Any, Any]]

CLOSING = 2.0  # how long close() lets procedures finish


@dataclass(frozen=True)
class Settings:
    hosts: list[Host]
    durable: bool
    call_timeout: float
    patience: float


class Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        # Not epoll, whose registrations a forked child shares and can undo.
        super().__init__(getattr(selectors, "PollSelector", selectors.SelectSelector)())

    async def getaddrinfo(self, *args: Any, **kwargs: Any) -> Any:
        """Not on the executor, which stops with the main thread and is waited for at exit."""
        found: Future[Any] = Future()
        found.set_running_or_notify_cancel()

        def look_up() -> None:
            try:
                found.set_result(socket.getaddrinfo(*args, **kwargs))
            except (OSError, ValueError) as error:
                found.set_exception(OSError(str(error)))

        threading.Thread(target=look_up, name="morphreg-dns", daemon=True).start()
        return await asyncio.wrap_future(found)


class Engine:
    """Three links, and the procedures that use them. Only `start` and `close` are thread-safe."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._hosts = settings.hosts.copy()
        self._links = [
            Link(name, self._hosts, settings.call_timeout)
            for name in ("the heartbeat", "the watcher", "calls")
        ]
        self.calls = self._links[-1]
        self.keeper = Keeper(*self._links)
        self._taking = asyncio.Lock()
        self._claims: dict[asyncio.Task[Any], Claim] = {}
        self._lines: dict[str, OrderedDict[Claim, None]] = {}
        self._stop = asyncio.Event()

        self._lock = threading.Lock()  # guards these three
        self._loop: Loop | None = None
        self._thread: threading.Thread | None = None
        self._closed = False

    def claim(self, name: str) -> Claim:
        with self._lock:
            if self._closed:
                raise Closed("the client is closed")
            if self._loop is None:
                loop = Loop()
                self._thread = threading.Thread(
                    target=self._run, args=[loop], name="morphreg", daemon=True
                )
                self._thread.start()
                self._loop = loop
            return Claim(name, self._loop)

    def start(self, claim: Claim, procedure: Procedure, timeout: float | None) -> None:
        with self._lock:
            if self._closed or self._loop is None:
                claim.finished.set_result(None)
                raise Closed("the client is closed")
            self._loop.call_soon_threadsafe(self._start, claim, procedure, timeout)

    def close(self) -> None:
        with self._lock:
            if not self._closed and self._loop is not None:
                self._loop.call_soon_threadsafe(self._stop.set)
            self._closed = True
        if self._thread is not None:
            self._thread.join()

    def _run(self, loop: Loop) -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        keepers = [asyncio.create_task(self._persist(duty)) for duty in self.keeper.duties()]
        await self._stop.wait()
        for claim in self._claims.values():
            claim.refuse(Closed("the client is closed"))
            claim.lose("the client is closed")
            claim.wake()
        if self._claims:
            await asyncio.wait(self._claims, timeout=CLOSING)
        # A cancelled call would have psycopg ask the server to cancel, and wait for that.
        for link in self._links:
            link.retire()
        await asyncio.sleep(0.01)
        while tasks := [task for task in (*keepers, *self._claims) if not task.done()]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=RETRY)
        for link in self._links:
            link.close()

    async def _persist(self, duty: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await duty()
            except Exception:  # noqa: BLE001 (every ticket of the process depends on it)
                log.exception("unexpected error; carrying on")
                await asyncio.sleep(1)

    def _start(self, claim: Claim, procedure: Procedure, timeout: float | None) -> None:
        task = asyncio.create_task(procedure(self, claim))
        self._claims[task] = claim
        task.add_done_callback(self._finish)
        if timeout is not None:
            # With no time to wait, the task still gets the server's first answer.
            claim.timer = asyncio.get_running_loop().call_later(
                timeout or self.settings.call_timeout, self.time_out, claim
            )

    def time_out(self, claim: Claim) -> None:
        trouble = self.calls.trouble and f" ({self.calls.trouble})"
        claim.refuse(Timeout(f"timed out waiting for {claim.name}{trouble}"))

    def _finish(self, task: asyncio.Task[Any]) -> None:
        claim = self._claims.pop(task)
        if claim.timer is not None:
            claim.timer.cancel()
        failure = Closed("the client is closed") if task.cancelled() else task.exception()
        if failure is None and not claim.ready.done():
            claim.ready.set_result(task.result())
        elif failure is not None and not isinstance(failure, Unwanted):
            claim.failure = failure
            claim.refuse(failure)
        claim.finished.set_result(None)

    async def retrying(
        self, once: Callable[[Callable[[], None]], Awaitable[T]], claim: Claim | None = None
    ) -> T:
        """Repeat `once(check)` through outages and lock waits, while the claim is wanted."""
        deadline = time.monotonic() + self.settings.patience

        def check() -> None:
            if claim is not None:
                claim.check_wanted()
            if self.calls.trouble and time.monotonic() > deadline:
                raise _OutOfPatience

        while True:
            try:
                return await once(check)
            except _OutOfPatience:
                raise Unavailable(f"gave up on the server: {self.calls.trouble}") from None
            except Unavailable:
                # Others' calls may succeed while this one breaks every connection.
                if time.monotonic() > deadline:
                    raise
            except (Busy, Conflict):
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(2 * RETRY)

    async def call(self, sql: str, *params: object, claim: Claim | None = None) -> list[TupleRow]:
        """A statement that is safe to repeat."""

        async def once(check: Callable[[], None]) -> list[TupleRow]:
            async with self.turn(check) if claim else self.calls.use(check=check):
                return await self.calls.rows(sql + IMPATIENTLY, *params)

        return await self.retrying(once, claim)

    @asynccontextmanager
    async def turn(self, check: Callable[[], None]) -> AsyncIterator[None]:
        """Takers line up here first, so that giving back never waits behind more than one."""
        async with self._taking, self.calls.use(check=check):
            yield

    @asynccontextmanager
    async def in_line(self, name: str, claim: Claim) -> AsyncIterator[None]:
        """One claim at a time for each name, in order. One that is no longer wanted steps out."""
        line = self._lines.setdefault(name, OrderedDict())
        line[claim] = None
        try:
            while next(iter(line)) is not claim:
                claim.check_wanted()
                await claim.pause()
            yield
        finally:
            del line[claim]
            if line:
                next(iter(line)).wake()
            else:
                del self._lines[name]

    @asynccontextmanager
    async def transaction(self, check: Callable[[], None]) -> AsyncIterator[float]:
        """For taking a ticket, which is then known before the commit. Yields when it began."""
        async with self.turn(check):
            await self.calls.begin(durable=self.settings.durable)
            yield time.monotonic()
            await self.calls.rows("COMMIT")

    async def lend(self, claim: Claim, ticket: Ticket, value: object) -> None:
        """Let the task in, and return when it has left. Tell it if the ticket is lost."""
        claim.check_wanted()
        claim.ticket = ticket
        claim.ready.set_result(value)
        while not claim.left:
            if claim.is_lost():
                # The task may still be at work, so nothing is given back before it leaves.
                self.keeper.drop(ticket)
                await claim.pause()
            else:
                await claim.pause(ticket.time_left)

    async def give_back(self, ticket: Ticket, sql: str) -> None:
        self.keeper.drop(ticket)
        if ticket.status != "ended" and ticket.error is None:
            try:
                await self.call(sql, ticket.text)
            except Error as error:
                log.warning("%s is left to lapse: %s", ticket.claim.name, error)
            self.keeper.look_now()


class _OutOfPatience(Exception):
    pass
