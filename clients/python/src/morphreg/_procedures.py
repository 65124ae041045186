"""What the client's thread does for each kind of claim, from taking to giving back."""

import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import NamedTuple

from psycopg.rows import TupleRow

from morphreg._claim import Claim, Ticket, Unwanted
from morphreg._engine import Engine
from morphreg._errors import Busy, InvalidArgument, LeaseLost, LimitExceeded, Timeout, Unavailable
from morphreg._keeper import RETRY
from morphreg._link import IMPATIENTLY
from morphreg._values import LONGEST, Result, Secret, repeat

CLOSE = "SELECT morphreg.pool_close(%s::text)"
RELEASE = "SELECT morphreg.instance_release(%s::text)"
RELEASE_KEY = "SELECT morphreg.idem_release(%s::text)"


async def _take(
    engine: Engine, claim: Claim, lease: float, give_back: str, sql: str, *params: object
) -> tuple[Ticket, TupleRow]:
    """Commit a statement that returns a ticket, its status, its fence and whatever else."""

    async def once(check: Callable[[], None]) -> tuple[Ticket, TupleRow]:
        ticket = None
        try:
            async with engine.transaction(check) as sent:
                [(text, status, fence, *rest)] = await engine.calls.rows(sql + IMPATIENTLY, *params)
                ticket = Ticket(text := Secret(text), claim, lease, sent, status, fence)
        except Unavailable:
            # The commit may have happened, or be on its way. Either way this ends the ticket.
            if ticket is not None:
                await engine.give_back(ticket, give_back)
            raise
        engine.keeper.keep(ticket)
        return ticket, tuple(rest)

    return await engine.retrying(once, claim)


async def _await_turn(
    engine: Engine, claim: Claim, ticket: Ticket, waiting: str | None, may_wait: bool
) -> bool:
    """Wait while the ticket has that status. False if it is of no use any more."""
    while True:
        if ticket.error is not None:
            raise ticket.error
        if ticket.status in ("unfiled", "ended"):
            return False
        if ticket.status != waiting and ticket.fresh:
            return True
        if ticket.status == waiting and not may_wait:
            engine.time_out(claim)
        claim.check_wanted()
        await claim.pause()


async def hold(
    engine: Engine,
    claim: Claim,
    *,
    identity: str,
    lease: float,
    priority: int,
    weight: int,
    node: str | None,
    may_wait: bool,
) -> None:
    # A restart forgets the queue, so a request that ends there is made again.
    while True:
        ticket, _ = await _take(
            engine,
            claim,
            lease,
            CLOSE,
            "SELECT ticket, status, fence"
            " FROM morphreg.pool_enqueue(%s::text, %s::interval, %s::bigint, %s::bigint, %s::text)",
            identity,
            timedelta(seconds=lease),
            priority,
            weight,
            node,
        )
        try:
            if await _await_turn(engine, claim, ticket, "queued", may_wait):
                return await engine.lend(claim, ticket, ticket.fence)
        finally:
            await engine.give_back(ticket, CLOSE)


async def instance(
    engine: Engine,
    claim: Claim,
    *,
    type: str,
    key: str,
    state: str | None,
    lease: float,
    may_wait: bool,
) -> None:
    # If the host goes before it has settled, its followers race to succeed it.
    while True:
        ticket, (is_host, found) = await _take(
            engine,
            claim,
            lease,
            RELEASE,
            "SELECT ticket, CASE hydration WHEN 'pending' THEN 'pending' ELSE 'held' END, id,"
            " created, state::text FROM morphreg.instance_acquire(%s::text, %s::text, %s::jsonb,"
            " lease => %s::interval, host => true)",
            type,
            key,
            state,
            timedelta(seconds=lease),
        )
        try:
            waiting = None if is_host else "pending"
            waits = ticket.status == waiting
            if not await _await_turn(engine, claim, ticket, waiting, may_wait):
                continue
            if waits:
                rows = await engine.call(
                    "SELECT state::text FROM morphreg.instance_find(%s::bigint)",
                    ticket.fence,
                    claim=claim,
                )
                if not rows or not await _await_turn(engine, claim, ticket, None, may_wait):
                    continue
                [(found,)] = rows
            claim.follows = not is_host
            return await engine.lend(claim, ticket, (ticket.fence, is_host, found))
        finally:
            await engine.give_back(ticket, RELEASE)


async def settle(engine: Engine, claim: Claim, *, ticket: Ticket, state: str | None) -> None:
    [(settled,)] = await engine.call(
        "SELECT morphreg.instance_settle(%s::text, true, %s::jsonb)",
        ticket.text,
        state,
        claim=claim,
    )
    engine.keeper.look_now()
    # False is also the answer to a repeat, after a reply was lost. The watcher will know.
    while not settled and ticket.status != "held":
        ticket.claim.check()
        await claim.sleep(RETRY)


async def unfile(engine: Engine, claim: Claim, *, ticket: Ticket) -> None:
    await engine.call("SELECT morphreg.instance_unfile(%s::text)", ticket.text, claim=claim)


@dataclass(frozen=True)
class Bucket:
    key: str
    limit: int
    period: timedelta
    burst: int | None


async def wait_for_rate(
    engine: Engine, claim: Claim, *, bucket: Bucket, cost: int, timeout: float | None
) -> None:
    deadline = time.monotonic() + (LONGEST if timeout is None else timeout)

    # A repeat after a lost reply may spend twice, which errs on the side of the limit.
    async def once(check: Callable[[], None]) -> list[TupleRow]:
        async with engine.turn(check):
            return await engine.calls.rows(
                "SELECT allowed, delay FROM morphreg.rate_take(%s::text, %s::bigint, %s::interval,"
                " %s::bigint, %s::bigint, %s::interval)" + IMPATIENTLY,
                bucket.key,
                bucket.limit,
                bucket.period,
                cost,
                bucket.burst,
                timedelta(seconds=max(deadline - time.monotonic(), 0)),
            )

    # Only the first of our tasks reserves. Returned units are handed out at the back of the
    # server's line, on top of those reserved there, so many cancellations would double the rate.
    async with nullcontext() if timeout == 0 else engine.in_line(bucket.key, claim):
        [(allowed, delay)] = await engine.retrying(once, claim)
        if delay is None:
            raise InvalidArgument(f"a cost of {cost} is more than {claim.name} can ever hold")
        if not allowed:
            raise Timeout(f"{claim.name} would need {delay:.3f} seconds more than the timeout")
        if claim.timer is not None:
            claim.timer.cancel()
        try:
            await claim.sleep(delay)
            claim.check_wanted()
        except Unwanted:
            await adjust(engine, claim, bucket=bucket, cost=-cost)
            raise
    claim.ready.set_result(None)
    while not claim.left:
        await claim.pause()
    if not claim.entered:
        await adjust(engine, claim, bucket=bucket, cost=-cost)


async def adjust(engine: Engine, claim: Claim, *, bucket: Bucket, cost: int) -> None:
    sent = False

    async def once(check: Callable[[], None]) -> None:
        nonlocal sent
        # To give units back twice would raise the limit.
        if sent and cost < 0:
            return
        async with engine.calls.use(check=check):
            sent = True
            await engine.calls.rows(
                "SELECT morphreg.rate_adjust(%s::text, %s::bigint, %s::interval, %s::bigint,"
                " %s::bigint)" + IMPATIENTLY,
                bucket.key,
                bucket.limit,
                bucket.period,
                cost,
                bucket.burst,
            )

    await engine.retrying(once)


@dataclass
class Outside:
    """One call of run_outside. The task sets the last three before it leaves."""

    key: str
    namespace: str
    fingerprint: str | None
    kind: str | None
    lease: float
    ttl: timedelta
    wait: float
    recovers: bool
    reply: str | None = None
    error: str | None = None
    not_done: bool = False


class _Begun(NamedTuple):
    ticket: Secret | None
    attempt: int
    outcome: str
    reply: str | None
    error: str | None


async def run_outside(engine: Engine, claim: Claim, *, job: Outside) -> Result | None:
    begun = await _reserve(engine, claim, job)
    if isinstance(begun, Result):
        return begun
    ticket, attempt = begun
    engine.keeper.keep(ticket)
    try:
        if not await _await_turn(engine, claim, ticket, None, True):
            raise LeaseLost(f"lost {claim.name} before the work began")
        await engine.lend(claim, ticket, attempt)
    finally:
        try:
            if job.reply is not None:
                await _complete(engine, job, ticket, attempt)
            elif job.error is not None:
                sql = "SELECT morphreg.idem_fail(%s::text, %s::text)"
                await engine.call(sql, ticket.text, job.error)
            elif job.not_done or (attempt == 1 and not claim.entered):
                await engine.call(RELEASE_KEY, ticket.text)
            else:
                await _abandon(engine, ticket)
        except (InvalidArgument, LimitExceeded):
            await _abandon(engine, ticket)
            raise
        finally:
            engine.keeper.drop(ticket)
    return None


async def _reserve(engine: Engine, claim: Claim, job: Outside) -> tuple[Ticket, int] | Result:
    """Commit an attempt. Its number is 1 unless one before it may have done the work."""
    # A key is begun at once, so a try whose connection breaks leaves it abandoned. Until the commit
    # its kind is this label, by which we know such a try for our own, and for one that did nothing.
    label = f"not started {secrets.token_hex(8)}"
    lookup = "SELECT state, kind, attempt FROM morphreg.idem_lookup(%s::text, %s::text)"
    deadline = time.monotonic() + job.wait
    pause = 0.01

    async def begin(kind: str | None, *, retry: bool = False) -> _Begun:
        [(text, *row)] = await engine.calls.rows(
            "SELECT ticket, attempt, outcome, reply::text, error FROM morphreg.idem_begin("
            "%s::text, %s::text, %s::text, %s::text, retry => %s::boolean,"
            " lease => %s::interval, ttl => %s::interval)" + IMPATIENTLY,
            job.key,
            job.fingerprint,
            job.namespace,
            kind,
            retry,
            timedelta(seconds=job.lease),
            job.ttl,
        )
        return _Begun(text and Secret(text), *row)

    async def take() -> tuple[_Begun, bool]:
        """Also says whether a try of our own, which is not over yet, is in the way."""
        begun = await begin(label)
        is_clean = True
        if begun.outcome in ("busy", "abandoned"):
            found = await engine.calls.rows(lookup, job.key, job.namespace)
            is_ours = bool(found) and found[0][1:] == (label, 1)
            if begun.outcome == "busy" or not (is_ours or job.recovers):
                return begun, is_ours
            begun = await begin(None if is_ours else job.kind, retry=True)
            is_clean = is_ours and begun.attempt <= 2
        if begun.ticket is not None and is_clean:
            await engine.calls.rows(RELEASE_KEY, begun.ticket)
            begun = await begin(job.kind)
        return begun, False

    async def once(check: Callable[[], None]) -> tuple[Ticket | None, _Begun, bool]:
        ticket = None
        try:
            async with engine.transaction(check) as sent:
                begun, is_ours = await take()
                if begun.ticket is not None:
                    ticket = Ticket(begun.ticket, claim, job.lease, sent, "held", is_key=True)
        except Unavailable:
            if ticket is None:
                raise
            # Ask what became of the commit. This waits for it, if it is still on its way.
            sent = time.monotonic()
            sql = "SELECT morphreg.renew(%s::text, %s::interval)"
            if await engine.call(sql, ticket.text, timedelta(seconds=job.lease)) != [(True,)]:
                raise
            ticket.confirm(sent)
        return ticket, begun, is_ours

    while True:
        ticket, begun, is_ours = await engine.retrying(once, claim)
        if ticket is not None:
            return ticket, begun.attempt
        if not (is_ours or (begun.outcome == "busy" and time.monotonic() < deadline)):
            return repeat(job.key, begun.outcome, begun.reply, begun.error)
        pause = min(2 * pause, 0.25)
        await claim.sleep(pause)


async def _complete(engine: Engine, job: Outside, ticket: Ticket, attempt: int) -> None:
    """Store the answer, even after the lease is lost: a late result is still the result."""
    with suppress(LeaseLost):
        sql = "SELECT morphreg.idem_complete(%s::text, %s::jsonb)"
        await engine.call(sql, ticket.text, job.reply)
        return
    # Either the key has gone to another, or we did answer it and missed the reply.
    engine.keeper.drop(ticket)
    look = partial(
        engine.call,
        "SELECT state, attempt, reply = %s::jsonb FROM morphreg.idem_lookup(%s::text, %s::text)",
        job.reply,
        job.key,
        job.namespace,
    )
    deadline = time.monotonic() + engine.settings.patience
    # It reads as in flight until a synchronous standby has the answer.
    while (rows := await look()) and rows[0][:2] == ("in_flight", attempt):
        if time.monotonic() > deadline:
            raise Busy(f"the answer to {ticket.claim.name} has not been confirmed")
        await asyncio.sleep(RETRY)
    if rows != [("done", attempt, True)]:
        raise LeaseLost(f"lost {ticket.claim.name}: its answer came too late", "MR001")


async def _abandon(engine: Engine, ticket: Ticket) -> None:
    """End the lease now, so that the next caller need not wait to find out what happened."""
    await engine.keeper.stop_renewing(ticket)
    await engine.give_back(ticket, "SELECT morphreg.renew(%s::text, '1 microsecond'::interval)")
