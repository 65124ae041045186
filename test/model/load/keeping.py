"""A job that keeps one ticket through any number of faults, and a crash too if it is durable."""

import time
from dataclasses import dataclass

from load.ledger import KEPT_LIMIT, require

# No lease runs out, so nothing but a crash excuses a loss.
LEASE = "1 day"


@dataclass
class Kept:
    name: str  # "pool", or a key
    ticket: str
    weight: int
    is_durable: bool
    crashes: int  # that were over before it was taken
    is_wanted: bool = False  # from the commit that took it, until it is given back
    since: int = None  # it was reported held


def giver(name):
    return "pool_close" if name == "pool" else "instance_release"


def take(worker):
    """Learns the ticket before the commit, so that it can give it back whatever happens."""
    name, weight = worker.rng.choice(("pool", "pool", "pool", "x", "y")), 1
    is_durable = worker.chance(0.75)
    worker.sql(f"BEGIN; SET LOCAL morphreg.durable_leases = {is_durable}")
    if name != "pool":
        row = worker.call("instance_acquire", type="kept", key=name, host=True, lease=LEASE)
    elif worker.chance(0.3):
        row = worker.call("pool_open", identity="kept", lease=LEASE)
    else:
        weight = worker.rng.choice((1, 1, 2, KEPT_LIMIT + 1))
        turn = {"priority": worker.rng.randint(-1, 1), "weight": weight}
        row = worker.call("pool_enqueue", identity="kept", lease=LEASE, **turn)
    if not row["ticket"]:
        worker.sql("ROLLBACK")
        return
    worker.kept = Kept(name, row["ticket"], weight, is_durable, worker.crashes_at_connect)
    worker.ledger.out[row["ticket"]] = name
    if row.get("created"):
        worker.call("instance_settle", ticket=row["ticket"], succeeded=True)
    worker.kept.is_wanted = worker.commit_or_not() and row.get("created", True)


def look(worker, kept):
    """Watches some tickets that have been given back as well, of either kind."""
    gone = worker.ledger.given_back[-3:]
    asked_at = time.monotonic_ns()
    rows = worker.rows(
        "watch",
        tickets=[kept.ticket, *gone],
        seen=["queued"] + ["ended"] * len(gone),
        wait="2 ms",
    )
    require(all(row["n"] == 1 for row in rows), "what was given back stays ended", rows)
    if rows and rows[0]["status"] == "held":
        if kept.since:
            # Each proof extends the tenure.
            worker.ledger.kept_tenures[kept.name, kept.ticket] = (kept.since, asked_at, kept.weight)
        kept.since = kept.since or time.monotonic_ns()
        if worker.crashes_at_connect > kept.crashes and kept.is_durable:
            kept.crashes = worker.crashes_at_connect
            worker.tally.add(worker.tally.faults, "tickets kept through a crash")
    elif rows or kept.since:
        may_be_lost = not (kept.is_durable and kept.since)
        has_crashed = worker.round.crashes_begun > kept.crashes
        require(may_be_lost and has_crashed, "a holder keeps its ticket", kept, rows)
        kept.is_wanted = False


def give_back(worker, kept):
    kept.is_wanted = False
    worker.ledger.let_go.add(kept.ticket)
    if worker.call(giver(kept.name), ticket=kept.ticket) in (True, "retained", "destroyed"):
        worker.ledger.given_back.append(kept.ticket)
        del worker.ledger.out[kept.ticket]
    worker.kept = None


def keep_a_ticket(worker):
    if not worker.kept:
        take(worker)
    if (kept := worker.kept) and kept.is_wanted:
        look(worker, kept)
    if kept and (not kept.is_wanted or worker.chance(0.2)):
        give_back(worker, kept)
