"""What the clients were told during one round, and the invariants that must hold over it."""

import threading
from collections import Counter, defaultdict

from expect import Mismatch
from wire import literal

POOL_LIMIT = 3
KEPT_LIMIT = 4
QUOTA = 10**9


def require(holds, invariant, *evidence):
    if not holds:
        raise Mismatch(f"broken invariant: {invariant}: {evidence}")


class Tally:
    """Counts, and the highest id and fence, over the whole run."""

    def __init__(self):
        self.lock = threading.Lock()
        self.calls = Counter()
        self.faults = Counter()
        self.jobs = Counter()
        self.highest = Counter()

    def add(self, counter, name, amount=1):
        with self.lock:
            counter[name] += amount

    def saw(self, kind, number, highest_before_call):
        require(
            highest_before_call < number < 2**53, f"{kind}s only rise", highest_before_call, number
        )
        with self.lock:
            self.highest[kind] = max(self.highest[kind], number)


def overlaps(tenures):
    """For each (start, end, holder), everyone who holds at its start, itself included."""
    current = []
    for tenure in sorted(tenures, key=lambda tenure: tenure[0]):
        current = [other for other in current if other[1] > tenure[0]] + [tenure]
        yield [holder for _, _, holder in current]


class Ledger:
    """A tenure runs from a client's getting something to its last proof that it still had it."""

    def __init__(self, name):
        self.name = name
        self.agents = [f"{name}-{letter}" for letter in "ab"]
        self.last_order = 0
        self.acknowledged = []
        self.appended = []
        self.pool_tenures = []
        self.instance_tenures = defaultdict(list)
        self.units = Counter()
        self.kept_tenures = {}
        self.out = {}  # the name that each kept ticket is for, until a commit gives it back
        self.let_go = set()
        self.given_back = []

    def check(self, control):
        self.check_orders(control)
        self.check_chains(control)
        self.check_kept(control)
        twice = [unit for unit, count in self.units.items() if count > 1]
        require(not twice, "no unit of a rate limit is given out twice", twice)
        for slots in overlaps(self.pool_tenures):
            numbered = [slot for slot in slots if slot]
            require(len(slots) <= POOL_LIMIT, "a pool has no more holders than its limit", slots)
            require(len(set(numbered)) == len(numbered), "a slot has one holder", slots)
        for key, tenures in self.instance_tenures.items():
            for ids in overlaps(tenures):
                require(len(set(ids)) == 1, "one live instance a key", key, ids)

    def check_kept(self, control):
        for name in {name for name, _ in self.kept_tenures}:
            tenures = [each for (its, _), each in self.kept_tenures.items() if its == name]
            for weights in overlaps(tenures):
                limit = KEPT_LIMIT if name == "pool" else 1
                require(sum(weights) <= limit, "limits hold across a crash", name, weights)
        recent = literal(self.given_back[-10000:])
        back = control.run(f"SELECT * FROM morphreg.watch({recent}) WHERE status <> 'ended'")
        require(not back, "what was given back stays ended", back)

    def check_orders(self, control):
        rows = control.run(
            f"""SELECT key,
                (SELECT count(*) FROM orders WHERE orders.key = keys.key) AS copies,
                (SELECT min(id) FROM orders WHERE orders.key = keys.key) AS placed,
                (SELECT reply::bigint FROM morphreg.idem_lookup(key) WHERE state = 'done')
                    AS replayed
            FROM generate_series(0, {self.last_order + 10}) AS n,
                concat('{self.name}-', n) AS keys (key)"""
        )
        for row in rows:
            require(row["copies"] <= 1, "no order is placed twice", row)
            require(
                row["placed"] == row["replayed"],
                "a key replays if and only if its order exists",
                row,
            )
        placed = {row["key"]: row["placed"] for row in rows}
        for key, order in self.acknowledged:
            require(
                placed[key] == order,
                "every acknowledged key has its order",
                key,
                order,
                placed[key],
            )

    def check_chains(self, control):
        for agent in self.agents:
            verdict = control.one(f"SELECT * FROM morphreg.chain_verify('event', {literal(agent)})")
            commits = control.one(f"SELECT count(*) FROM appends WHERE agent = {literal(agent)}")
            require(verdict["valid"], "chains verify", agent, verdict)
            require(
                verdict["total_records"] == commits,
                "a chain has as many records as commits",
                verdict,
                commits,
            )
        missing = control.run(
            f"""SELECT unnest({literal(self.appended)}) EXCEPT
            SELECT encode(hash, 'hex') FROM morphreg.chain_records
            WHERE chain = 'event' AND agent_id = ANY({literal(self.agents)})"""
        )
        require(not missing, "every acknowledged append is in its chain", missing)
