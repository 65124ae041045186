"""The life of directory and pool tickets: connections, transactions, leases and guards."""

from expect import Chosen

from models.base import INSTANT, LONG, Model, Refused, call


class Ticket(Chosen):
    def __init__(self, plausible, holds, client, lease, xact):
        super().__init__("a new ticket", plausible)
        self.holds = holds
        self.client = None if lease else client
        self.lease = lease
        self.xact = xact
        self.live = True
        self.cause = None
        self.guards = set()


def is_live(ticket):
    return isinstance(ticket, Ticket) and ticket.live


class TicketModel(Model):
    def __init__(self, rng):
        super().__init__(rng)
        self.tickets = []

    def ticket_ended(self, ticket):
        """The ticket stops working. What it holds may still be under guard."""

    def pass_on(self, ticket):
        """What the ticket held is free for others."""
        raise NotImplementedError

    def lifetime(self):
        return self.pick(
            {}, {}, {}, {"xact": True}, {"lease": LONG}, {"lease": LONG}, {"lease": INSTANT}
        )

    def some_ticket(self):
        return self.pick_ticket(self.tickets, is_live)

    def ticket_moves(self, client):
        return [
            (5, call("renew", ticket=self.some_ticket(), lease=self.pick(INSTANT, INSTANT, LONG))),
            (8 if client.in_transaction else 1, call("guard", ticket=self.some_ticket())),
        ]

    def issue(self, client, holds, lease, xact):
        ticket = Ticket(self.is_new_ticket, holds, client, lease, xact)
        self.tickets.append(ticket)
        client.defer(rollback=lambda: self.end(ticket, "vanished"))
        return ticket

    def end(self, ticket, cause):
        if ticket.live:
            ticket.live, ticket.cause = False, cause
            self.ticket_ended(ticket)
            if not ticket.guards:
                self.pass_on(ticket)

    def renew(self, _client, ticket, lease):
        if not is_live(ticket):
            return False
        ticket.lease, ticket.client, ticket.xact = lease, None, False
        return True

    def guard(self, client, ticket):
        if not is_live(ticket):
            raise Refused("MR001")
        ticket.guards.add(client)
        return True

    def transaction_ended(self, client, committed):
        for ticket in self.tickets:
            if ticket.xact and ticket.client is client:
                self.end(ticket, "committed" if committed else "vanished")
            if client in ticket.guards:
                ticket.guards.remove(client)
                if not ticket.guards and not ticket.live:
                    self.pass_on(ticket)

    def session_ended(self, client):
        for ticket in self.tickets:
            if ticket.client is client:
                self.end(ticket, "vanished")

    def time_passes(self):
        for ticket in self.tickets:
            if ticket.lease == INSTANT:
                self.end(ticket, "vanished")
