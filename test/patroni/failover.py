"""Clients place orders while Patroni changes the leader. Run it with `make test-patroni`."""

import logging
import os
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

from cluster import Cluster
from processes import log_of, supervised, wait_until
from shop import CLIENTS, SEATS, TENANTS, Shop, place_order

# Its tenant is no client's, so that no waiting commit has the lock on its chain.
STRANDED = ("latecomer", "order 0")


def require(holds, words):
    if not holds:
        raise SystemExit(f"FAILED {words}")
    print(f"  ok  {words}", flush=True)


def one(db, query, *values):
    return db.execute(query, values).fetchone()[0]


@contextmanager
def event(shop, client, title):
    """Two seats are held right through it. A server that forgot them would admit too many."""
    print(title, flush=True)
    with shop.seat(client) as first, shop.seat(client) as second:
        shop.await_work()
        yield
        shop.await_work()
        with shop.connect() as db, db.transaction():
            first.guard(db)
            second.guard(db)
    print("  ok  work goes on, and the seats that were held are still held", flush=True)


def kill_leader(cluster, shop):
    """It dies with commits that no standby has, so that it cannot rejoin without a rewind."""
    victim = cluster.leader()
    victim.stop_sending_wal()
    with victim.connect() as db:
        waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
        wait_until(lambda: one(db, waiting), "a client's commit to wait for the standbys")
        db.execute("SET synchronous_commit = local")
        place_order(db, *STRANDED)
    victim.kill()
    cluster.etcd.expire_leader()

    with cluster.leader().connect() as db:
        result = place_order(db, *STRANDED)
    shop.note(STRANDED, result)
    require(not result.replayed, "a key that did not wait for a standby is lost, and runs again")
    return victim


def rejoin(cluster, member):
    def ids(member):
        return (member.data / "morphreg.ids").read_bytes()

    # A new copy of the data directory would have new files.
    with open(member.data / "global/pg_control") as control:
        own_ids, logged = ids(member), len(member.log.read_bytes())
        member.start()
        leader = cluster.leader()
        log = member.log.read_bytes()[logged:]
        require(
            b"servers diverged at" in log
            and b"pg_rewind exit code=0" in log
            and os.fstat(control.fileno()).st_nlink == 1,
            f"pg_rewind took {member.name} back to where it diverged, in place",
        )
    require(own_ids != ids(member) == ids(leader), "it now has the leader's morphreg.ids")


def check_member(member, shop, position):
    print(f"on {member.name}")
    with member.connect() as db:
        has_replayed = "SELECT NOT pg_is_in_recovery() OR pg_last_wal_replay_lsn() >= %s::pg_lsn"
        wait_until(lambda: one(db, has_replayed, position), f"{member.name} to catch up")
        rows = db.execute("SELECT tenant, key, id::text FROM orders").fetchall()
        records = db.execute(
            "SELECT agent_id, content FROM morphreg.chain_records WHERE chain = 'shop.orders'"
        ).fetchall()
        chains = db.execute(
            "SELECT agent_id, valid"
            " FROM morphreg.chain_heads, morphreg.chain_verify(chain, agent_id)"
            " WHERE chain = 'shop.orders'"
        ).fetchall()

    orders = defaultdict(set)
    for tenant, key, order in rows:
        orders[tenant, key].add(order)
    require(len(rows) == len(orders), f"none of the {len(rows)} orders exists twice")
    require(
        all(orders[key] == told for key, told in shop.answers.items()),
        "every order that was acknowledged is there, with the same id",
    )
    require(
        sorted(chains) == sorted((tenant, True) for tenant in [*TENANTS, STRANDED[0]])
        and sorted(records) == sorted((tenant, order) for tenant, _, order in rows),
        f"all {len(chains)} chains verify, and have each order once",
    )


def check(cluster, shop):
    counts = shop.counts
    print(f"after {counts['answer']} answers and {counts['retry']} retries")
    require(shop.most_seated == SEATS, f"the pool of {SEATS} was filled, and never passed")
    require(not counts["fallen fence"], "every fence was above those before it")
    with shop.connect() as db:
        admits = "SELECT admits FROM morphreg.pool_capacity('checkout')"
        wait_until(lambda: one(db, admits) == SEATS, "every seat to be free")
        repeats = {key: place_order(db, *key) for key in shop.answers}
        require(
            all(got.replayed and {got.reply} == shop.answers[key] for key, got in repeats.items()),
            "every key replays the one answer that it ever gave",
        )
        position = one(db, "SELECT pg_current_wal_flush_lsn()::text")
    for member in cluster.members:
        check_member(member, shop, position)


def main():
    logging.basicConfig(filename=log_of("clients"), format="%(asctime)s %(name)s %(message)s")
    print(f"{CLIENTS} clients retry orders for {len(TENANTS)} tenants under Patroni", flush=True)
    with tempfile.TemporaryDirectory() as home, supervised():
        cluster = Cluster(Path(home))
        first_leader = cluster.leader()
        shop = Shop(cluster.conninfo)
        shop.open()
        with shop.client() as client:
            with event(shop, client, "a switchover"):
                cluster.switch_over(next(m for m in cluster.members if m is not first_leader))
            with event(shop, client, "the leader is killed"):
                victim = kill_leader(cluster, shop)
            with event(shop, client, "the old leader rejoins"):
                rejoin(cluster, victim)
            with event(shop, client, "a switchover to the member that was rewound"):
                cluster.switch_over(victim)
            shop.close()
            check(cluster, shop)


if __name__ == "__main__":
    main()
