"""Clients place orders through a router while tenants move. Run it with `make demo-sharded`."""

import argparse
import random
import sys
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from uuid import UUID

import psycopg
from move import IMPORTED, Connection, connect, move
from servers import Server, cluster

CLIENTS = 8
SEATS = 6
TENANTS = [f"tenant{n}" for n in range(20)]
STRAY_SHARE = 0.1
CALLS_BETWEEN_MOVES = 100
PATIENCE = 120

# The primary that is killed. The pool is on the other.
VICTIM = 1

Key = tuple[str, str]


class Ledger:
    """What the clients were told."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.answers: defaultdict[Key, set[UUID]] = defaultdict(set)
        self.counts: Counter[str] = Counter()
        self.seated = self.most_seated = 0
        self.done = threading.Event()
        self.outage = threading.Event()

    def count(self, what: str) -> None:
        with self.lock:
            self.counts[what] += 1

    def note_answer(self, key: Key, outcome: str, order: UUID) -> None:
        with self.lock:
            self.answers[key].add(order)
            self.counts[outcome] += 1
            self.counts["answered"] += 1

    def note_seat(self, change: int) -> None:
        with self.lock:
            self.seated += change
            self.most_seated = max(self.most_seated, self.seated)


def one_row(db: Connection, query: str, *values: object) -> tuple[Any, ...]:
    (row,) = db.execute(query.encode(), values).fetchall()
    return row


def try_order(db: Connection, key: Key, ledger: Ledger, refusal: str) -> bool:
    """False if the order has to be sent again."""
    try:
        outcome, order = one_row(db, "SELECT * FROM place_order(%s, %s)", *key)
    except psycopg.Error as error:
        if error.sqlstate == "MR002":
            ledger.count(refusal)
        elif ledger.outage.is_set():
            ledger.count("outage")
        else:
            raise
        return False
    if outcome != "busy":
        ledger.note_answer(key, outcome, order)
    return bool(outcome != "busy")


def stray(primary: Server, key: Key, ledger: Ledger) -> None:
    """Goes around the router, to a primary that may or may not have the tenant."""
    try:
        with connect(primary.address) as db:
            try_order(db, key, ledger, "stray refused")
    except psycopg.OperationalError:
        if not ledger.outage.is_set():
            raise


def place(db: Connection, key: Key, ledger: Ledger) -> bool:
    (ticket,) = one_row(db, "SELECT take_seat()")
    if ticket is None:
        return False
    ledger.note_seat(1)
    placed = try_order(db, key, ledger, "routed refused")
    ledger.note_seat(-1)
    db.execute("SELECT leave_seat(%s)", [ticket])
    return placed


def client(router: Server, primaries: list[Server], ledger: Ledger) -> None:
    with connect(router.address) as db:
        while not ledger.done.is_set():
            # The keys in use grow slowly, so most calls repeat one, old or new.
            number = random.randint(0, ledger.counts["answered"] // (4 * len(TENANTS)))
            key = (random.choice(TENANTS), f"order {number}")
            if random.random() < STRAY_SHARE:
                stray(random.choice(primaries), key, ledger)
            while not place(db, key, ledger) and not ledger.done.is_set():
                time.sleep(0.01)


def await_calls(ledger: Ledger, clients: list[Future[None]]) -> None:
    wanted = ledger.counts["answered"] + CALLS_BETWEEN_MOVES
    deadline = time.monotonic() + PATIENCE
    while ledger.counts["answered"] < wanted:
        for each in clients:
            if each.done():
                each.result()
        if time.monotonic() > deadline:
            raise SystemExit("the clients get no answers")
        time.sleep(0.005)


def interrupted_move(router: Server, victim: Server, tenant: str, ledger: Ledger) -> None:
    """From here on, a client may find that its connection to the victim has gone."""
    ledger.outage.set()
    try:
        for step in move(router.address, tenant, VICTIM):
            if step == IMPORTED:
                victim.kill()
    except psycopg.OperationalError:
        print(
            f"shard {VICTIM} was killed as it imported {tenant}; it restarts, and so does the move"
        )
        ledger.count("crash")
        victim.start()


def move_tenants(
    router: Server, primaries: list[Server], ledger: Ledger, clients: list[Future[None]], count: int
) -> None:
    with connect(router.address) as db:
        for number in range(count):
            await_calls(ledger, clients)

            # A few tenants move often, and so come back to where they were.
            tenant = random.choice(TENANTS[:4] if number % 2 else TENANTS)
            crashes = number == count // 2
            if crashes:
                list(move(router.address, tenant, 1 - VICTIM))
            target = 1 - one_row(db, "SELECT shard_of(%s)", tenant)[0]
            if crashes:
                interrupted_move(router, primaries[VICTIM], tenant, ledger)
            list(move(router.address, tenant, target))
    await_calls(ledger, clients)


def report(words: str, holds: bool) -> bool:
    print(f"  {'ok    ' if holds else 'FAILED'} {words}")
    return holds


def check(primaries: list[Server], ledger: Ledger) -> bool:
    orders: defaultdict[Key, list[UUID]] = defaultdict(list)
    logged: list[UUID] = []
    chains: list[tuple[Any, ...]] = []
    for primary in primaries:
        with connect(primary.address) as db:
            for tenant, key, order in db.execute("SELECT tenant, key, id FROM orders"):
                orders[tenant, key].append(order)
            records = "SELECT content::uuid FROM morphreg.chain_records WHERE chain = 'shop.orders'"
            logged += [order for (order,) in db.execute(records)]
            chains += db.execute("""SELECT agent_id, valid FROM morphreg.chain_heads,
                                    morphreg.chain_verify(chain, agent_id)""").fetchall()

    placed = sorted(order for found in orders.values() for order in found)
    missing = [key for key, told in ledger.answers.items() if told != set(orders.get(key, []))]
    counts = ledger.counts
    return all(
        [
            report(
                f"{counts['answered']} answers for {len(orders)} keys; no order exists twice",
                len(placed) == len(orders) and counts["replay"] > 0,
            ),
            report("every order that was acknowledged is there, with the same id", not missing),
            report(
                f"all {len(chains)} chains verify, and have each order once",
                all(valid for _, valid in chains)
                and sorted(agent for agent, _ in chains if agent != "-") == sorted(TENANTS)
                and sorted(logged) == placed,
            ),
            report(
                f"MR002 refused {counts['stray refused']} calls that went straight to the wrong"
                f" shard, and {counts['routed refused']} that met a move",
                counts["stray refused"] > 0,
            ),
            report("one move was finished after a crash", counts["crash"] == 1),
            report(
                f"at most {ledger.most_seated} clients were in the pool of {SEATS} at once",
                ledger.most_seated <= SEATS,
            ),
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moves", type=int, default=60, help="how many times a tenant moves")
    moves = max(parser.parse_args().moves, 10)
    ledger = Ledger()

    print(f"{CLIENTS} clients retry orders for {len(TENANTS)} tenants, during {moves} moves")
    with cluster(TENANTS, SEATS) as (router, primaries):
        with ThreadPoolExecutor(CLIENTS) as threads:
            clients = [threads.submit(client, router, primaries, ledger) for _ in range(CLIENTS)]
            try:
                move_tenants(router, primaries, ledger, clients, moves)
            finally:
                ledger.done.set()
        for each in clients:
            each.result()
        return 0 if check(primaries, ledger) else 1


if __name__ == "__main__":
    sys.exit(main())
