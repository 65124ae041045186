"""Requests in a pool's queue, and the views of who holds and who waits."""

from dataclasses import dataclass
from itertools import count

from expect import Chosen, Unordered

from models.base import INSTANT, LONG, Client, Refused, Unspecified, Waits, call
from models.pool import IDENTITIES, Session
from models.scheduling import Scheduling
from models.tickets import is_live

# Sees only what has been committed.
OUTSIDER = Client("outsider")


@dataclass(eq=False)
class Request(Session):
    """A session that has no fence until its turn comes."""

    turn: tuple = None  # the lowest goes first


class Queues(Scheduling):
    quick_seeds = 6
    setup = """
        CREATE OR REPLACE FUNCTION morphreg.sessions_in(name text)
        RETURNS SETOF morphreg.pool_sessions LANGUAGE sql
        AS 'SELECT * FROM morphreg.pool_sessions WHERE identity = name';
        CREATE OR REPLACE FUNCTION morphreg.queue_of(name text)
        RETURNS SETOF morphreg.pool_holds LANGUAGE sql
        AS $$SELECT * FROM morphreg.pool_holds WHERE identity = name AND state <> 'held'
             ORDER BY position$$"""

    def __init__(self, rng):
        super().__init__(rng)
        self.scheduling_weight = self.pick(0, 0, 1)
        self.arrivals = count(1)
        self.requests = []  # that are queued
        self.waiter_turns = {}
        self.labels = {}  # of each ticket
        self.resized = set()  # in this step

    def size(self):
        return {**super().size(), "overflow": self.pick(0, 0, 1, 2, 3)}

    def moves(self, client):
        identity = self.pick(*IDENTITIES)
        request = call(
            "pool_enqueue",
            identity=identity,
            lease=INSTANT if self.maybe(True, 0.1) else LONG,
            priority=self.pick(None, None, 0, 1, 1, -1, 2**63 - 1, -(2**63) + 1),
            weight=self.pick(None, 1, 1, 2, 2, 2, 3, 1000000),
            node=f"request {len(self.tickets)}",
        )
        # The rules do not say which limits a request meets while its own caller changes them.
        weight = 0 if self.pools[identity].editor is client else 22
        queued = self.pick_ticket(self.tickets, lambda ticket: ticket.holds in self.requests)
        held = self.pick_ticket(self.tickets, lambda ticket: ticket.live and ticket.holds.fence)
        return [
            *super().moves(client),
            (weight, request),
            (8, call("watch", tickets=[queued], seen=["queued"], wait=LONG)),
            (10, call("pool_close", ticket=held)),
        ]

    def readings(self):
        views = [call(view, name=name) for view in ("sessions_in", "queue_of") for name in "pP"]
        return super().readings() + views

    def queued(self, pool):
        return sorted((each for each in self.requests if each.pool is pool), key=lambda r: r.turn)

    def contenders(self, pool):
        """The requests that could ever fit. The others hold nobody up."""
        total = pool.limits.total() if pool.limits else 0
        return [request for request in self.queued(pool) if request.weight <= total]

    def turn_of(self, client):
        return self.waiter_turns[client] if client in self.sleepers else (0, float("inf"))

    def admits(self, client, pool):
        if any(request.turn < self.turn_of(client) for request in self.contenders(pool)):
            return 0
        return super().admits(client, pool)

    def serve(self, pool):
        for request in self.contenders(pool):
            ahead = sum(self.turn_of(waiter) < request.turn for waiter in self.queue(pool))
            if pool.free(OUTSIDER) - self.placements(pool) - ahead < request.weight:
                break
            self.requests.remove(request)
            request.fence = self.unseen_fence()
            self.seat(request)

    def unseen_fence(self):
        """It is drawn now, and may be seen after later ones."""
        floor = self.highest

        def rises(number):
            self.drawn[fence] = number
            return floor < number < 2**53

        fence = Chosen("a number higher than any before its turn", rises)
        return fence

    def time_passes(self):
        super().time_passes()
        for pool in self.pools.values():
            self.serve(pool)

    def edit(self, client, pool, limits):
        def note():
            self.resized.add(pool)

        super().edit(client, pool, limits)
        client.defer(commit=note, rollback=note)

    def transaction_ended(self, client, committed):
        super().transaction_ended(client, committed)
        if any(pool.changes > 1 and self.queued(pool) for pool in self.resized):
            raise Unspecified("one step resizes a pool and frees room, and the order decides")

    def step_ended(self):
        super().step_ended()
        self.resized.clear()

    def dropped(self, pool):
        super().dropped(pool)
        for request in self.queued(pool):
            self.end(request.tickets[0], "vanished")

    def pass_on(self, ticket):
        if ticket.holds in self.requests:
            self.requests.remove(ticket.holds)
            ticket.holds.pool.changes += 1
        else:
            super().pass_on(ticket)

    def sight(self, _client, ticket):
        return "held" if ticket.holds.fence else "queued", ticket.holds.fence

    def pool_enqueue(self, client, identity, lease, node, priority=0, weight=1):
        pool = self.defined(client, identity)
        request = Request(pool, None, None, weight=weight, turn=(-priority, next(self.arrivals)))
        ticket = self.join(client, request, lease)["ticket"]
        self.labels[ticket] = {"node": node}
        self.requests.append(request)
        self.serve(pool)
        if request.fence:
            self.reported(client, ticket)
        return {**self.sighting(client, ticket), "ticket": ticket}

    def pool_open(self, client, identity, **request):
        try:
            row = super().pool_open(client, identity, **request)
        except Waits:
            if client not in self.sleepers:
                self.waiter_turns[client] = (0, next(self.arrivals))
            raise
        self.labels[row["ticket"]] = {name: request.get(name) for name in ("node", "run", "branch")}
        return row

    def pool_drop(self, client, identity):
        if self.queued(self.editable(client, identity)):
            raise Refused("55006")
        return super().pool_drop(client, identity)

    def pool_capacity(self, client, identity, **pinning):
        row = super().pool_capacity(client, identity, **pinning)
        pool = self.pools[identity]
        if row["overflow"] is None and not pool.is_being_dropped():
            row["admits"] = None
        return {**row, "waiting": row["waiting"] + len(self.queued(pool))}

    def session_row(self, ticket):
        session = ticket.holds
        kind = "slot" if session.slot else "request" if isinstance(session, Request) else "overflow"
        lifetime = "lease" if ticket.lease else "transaction" if ticket.xact else "connection"
        # The fence comes last, so that it is learned only from the right row.
        return {
            **self.labels.get(ticket, {}),
            "kind": "maintenance" if session.maintenance else kind,
            "slot": session.slot,
            "weight": session.weight,
            "lifetime": lifetime if is_live(ticket) else "guard",
            "fence": session.fence,
        }

    def sessions_in(self, _client, name):
        sessions = self.pools[name].sessions
        return Unordered(self.session_row(ticket) for each in sessions for ticket in each.tickets)

    def queue_of(self, _client, name):
        pool = self.pools[name]
        rows = {
            self.turn_of(waiter): {"state": "waiting", "weight": 1} for waiter in self.queue(pool)
        }
        for request in self.queued(pool):
            labels = self.labels[request.tickets[0]]
            rows[request.turn] = {"state": "queued", "weight": request.weight, **labels}
        return [
            {**rows[turn], "priority": -turn[0], "position": position}
            for position, turn in enumerate(sorted(rows), 1)
        ]
