"""Which tickets a restart must keep, may keep and must not keep. Mixed into a TicketModel."""

from expect import Rows

from models.base import INSTANT, LONG, call
from models.tickets import is_live


class Durable:
    restarts = 3
    session_settings = (("durable_leases", "on"), ("durable_leases", "off"))
    quick_seeds = 5

    def __init__(self, rng):
        super().__init__(rng)
        self.settings["durable_leases"] = self.pick("on", "on", "on", "off")
        self.durable = set()
        self.taken = set()  # by a transaction that committed
        self.saved = set()  # a commit has made them durable
        self.maybe_saved = set()
        self.barred = set()  # ended for good

    def may_return_together(self, tickets):
        """No committed successor stands in their way."""
        raise NotImplementedError

    def rebuild(self, survivors, ask):
        raise NotImplementedError

    def lifetime(self):
        return self.maybe({"lease": LONG}, 0.5) or super().lifetime()

    def ticket_moves(self, client):
        """Ends that no commit records are the hard case, so there are more of them."""
        ticket = self.pick_ticket(self.tickets, lambda each: each.live and each in self.saved)
        return [*super().ticket_moves(client), (4, call("renew", ticket=ticket, lease=INSTANT))]

    def leased(self, client, ticket):
        if (self.settings | client.settings)["durable_leases"] == "on":
            self.durable.add(ticket)
        self.save(client, ticket)

    def save(self, client, ticket):
        """A lease of an INSTANT is over before anybody can see that it came back."""

        def commit():
            self.saved.add(ticket)

        def rollback():
            # No rollback undoes a renewal, so the rest of the transaction may yet record it.
            if client.savepoints:
                self.maybe_saved.add(ticket)

        if ticket in self.durable and ticket.lease == LONG:
            client.defer(commit=commit, rollback=rollback)

    def bar(self, client, tickets):
        tickets = list(tickets)
        client.defer(commit=lambda: self.barred.update(tickets))

    def ended_tickets(self):
        return [ticket for ticket in self.tickets if not ticket.live]

    def ending(self, client, action):
        """Runs a call that gives tickets back, or evicts them."""
        before = [ticket for ticket in self.tickets if ticket.live]
        result = action()
        self.bar(client, (ticket for ticket in before if not ticket.live))
        return result

    def issue(self, client, holds, lease, xact):
        ticket = super().issue(client, holds, lease, xact)
        client.defer(commit=lambda: self.taken.add(ticket))
        if lease:
            self.leased(client, ticket)
        return ticket

    def renew(self, client, ticket, lease):
        if renewed := super().renew(client, ticket, lease):
            self.leased(client, ticket)
        return renewed

    def restarted(self, ask):
        certain = set(filter(is_live, self.saved & self.taken))
        possible = (self.saved | self.maybe_saved) - self.barred - certain
        doubtful = [ticket for ticket in self.tickets if ticket in possible]

        def returned(rows):
            return {doubtful[row["n"] - 1] for row in rows}

        # Otherwise nothing is asked, so that any call can be the first to meet the survivors.
        if doubtful:
            certain |= returned(
                ask(
                    call("watch", tickets=doubtful, seen=["ended"] * len(doubtful)),
                    Rows(
                        "no ticket beside its successor",
                        lambda rows: (
                            isinstance(rows, list) and self.may_return_together(returned(rows))
                        ),
                    ),
                )
            )
        for ticket in self.tickets:
            ticket.live = ticket in certain
            ticket.client, ticket.xact, ticket.lease, ticket.guards = None, False, LONG, set()
        self.durable, self.taken, self.saved = set(certain), set(certain), set(certain)
        self.maybe_saved, self.barred = set(), set()
        self.rebuild([ticket for ticket in self.tickets if ticket.live], ask)
