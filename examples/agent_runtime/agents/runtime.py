"""One process of the runtime. It takes any message, and finds the conversation's host."""

import argparse
import json
import logging
import threading
import time
from dataclasses import asdict, dataclass
from datetime import timedelta
from http import HTTPStatus
from typing import Any, Self

from sqlalchemy import Row
from sqlalchemy.exc import DBAPIError

from agents.conversation import Conversation
from agents.db import call, call_and_commit, transaction
from agents.model import Model
from agents.web import Json, JsonServer, RequestError, post

ATTEMPTS = 5
IDLE_SECONDS = 300
FORWARD_SECONDS = 60
LOAD_WAIT = timedelta(seconds=10)
LONGEST_NAME = 200
TICKET_ENDED = "MR001"


@dataclass(frozen=True)
class Message:
    """The body of a request."""

    agent: str
    conversation: str
    text: str
    record: str | None = None

    @classmethod
    def parse(cls, body: Json) -> Self:
        """Check a request's fields."""
        given = {name: value for name, value in body.items() if value is not None}
        required = {"agent", "conversation", "text"}
        if (
            required == given.keys() - {"record"}
            and all(isinstance(v, str) and v and "\0" not in v for v in given.values())
            and max(len(given["agent"]), len(given["conversation"])) <= LONGEST_NAME
        ):
            return cls(**given)
        raise RequestError(
            HTTPStatus.BAD_REQUEST,
            "send agent, conversation, text and optionally record, as non-empty"
            f" strings; the first two may have {LONGEST_NAME} characters",
        )


class Runtime:
    """Hosts some conversations, and forwards messages for the others."""

    def __init__(self, address: str, model: Model, lease: timedelta) -> None:
        self.address = address
        self.model = model
        self.lease = lease
        self.hosted: dict[int, Conversation] = {}

    def answer(self, body: Json) -> Json:
        """Deliver a message, to a new host if the old one turns out to be gone."""
        message = Message.parse(body)
        for _ in range(ATTEMPTS):
            instance = self.acquire(message)
            try:
                if reply := self.deliver(instance, message):
                    return reply
            finally:
                # The creator's ticket stays with the conversation.
                if not instance.created:
                    call_and_commit("instance_release", ticket=instance.ticket)
        raise RequestError(HTTPStatus.SERVICE_UNAVAILABLE, "no host could be found")

    def acquire(self, message: Message) -> Row[Any]:
        """Attach to the conversation, or become its host and load it."""
        with transaction() as session:
            instance = call(
                session,
                "instance_acquire",
                type="conversation",
                key=message.conversation,
                state=json.dumps({"host": self.address}),
                wait=LOAD_WAIT,
                lease=self.lease,
                host=True,
            )
            if instance.created:
                conversation = Conversation(message.conversation, instance.ticket)
                conversation.load(session)
                self.hosted[instance.id] = conversation
                call(session, "instance_settle", ticket=instance.ticket, succeeded=True)
        return instance

    def deliver(self, instance: Row[Any], message: Message) -> Json | None:
        """Get the host's reply, or None if nothing was done and a new host is needed."""
        if instance.hydration == "pending" and not instance.created:
            return None
        if conversation := self.hosted.get(instance.id):
            return self.run_here(instance.id, conversation, message)
        host = instance.state["host"]
        # This address, but not in `hosted`: an earlier process on the same port.
        if host != self.address and (reply := forward(host, message)):
            return reply
        call_and_commit("instance_unfile", ticket=instance.ticket)
        return None

    def run_here(
        self, instance_id: int, conversation: Conversation, message: Message
    ) -> Json | None:
        """Take the turn, unless the conversation has moved in the meantime."""
        try:
            turn = conversation.take_turn(self.model, message.agent, message.text, message.record)
        except DBAPIError as error:
            if getattr(error.orig, "sqlstate", None) != TICKET_ENDED:
                raise
            self.hosted.pop(instance_id, None)
            return None
        return {**turn, "host": self.address}

    def keep_leases(self) -> None:
        """Renew for ever; after a database error, the next round tries again."""
        while True:
            time.sleep(self.lease.total_seconds() / 3)
            try:
                self.renew_all()
            except DBAPIError:
                logging.getLogger(__name__).exception("could not renew the leases")

    def renew_all(self) -> None:
        """Keep the conversations in use, and forget the idle and the lost."""
        for instance_id, conversation in self.hosted.copy().items():
            ticket = conversation.ticket
            if time.monotonic() - conversation.last_used > IDLE_SECONDS:
                call_and_commit("instance_release", ticket=ticket)
            elif call_and_commit("renew", ticket=ticket, lease=self.lease).renew:
                continue
            self.hosted.pop(instance_id, None)


def forward(host: str, message: Message) -> Json | None:
    """Pass a message on; None if nothing listens there."""
    try:
        return post(host, asdict(message), FORWARD_SECONDS)
    except ConnectionRefusedError:
        return None
    except OSError as error:
        # The host may have committed the turn, so it must not be sent again.
        raise RequestError(HTTPStatus.BAD_GATEWAY, f"{host}: {error}") from error


def main() -> None:
    """Serve until killed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--model", required=True, help="host:port of the model API")
    parser.add_argument("--lease", type=float, default=15, help="in seconds")
    options = parser.parse_args()

    server = JsonServer(options.port)
    lease = timedelta(seconds=options.lease)
    runtime = Runtime(server.address, Model(options.model), lease)
    threading.Thread(target=runtime.keep_leases, daemon=True).start()
    server.serve(runtime.answer)


if __name__ == "__main__":
    main()
