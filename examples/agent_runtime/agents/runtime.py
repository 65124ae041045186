"""One process of the runtime. It takes any message, and finds the conversation's host."""

import argparse
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from http import HTTPStatus
from typing import Self

import morphreg
from sqlalchemy.exc import OperationalError

from agents.conversation import Conversation
from agents.db import client
from agents.model import Model
from agents.web import Json, JsonServer, RequestError, post

ATTEMPTS = 5
FORWARD_SECONDS = 60
LOAD_SECONDS = 30
LONGEST_NAME = 200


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

    def __init__(self, address: str, model: Model, lease: float, idle: float) -> None:
        self.address, self.model, self.lease, self.idle = address, model, lease, idle
        self.hosted: dict[int, Conversation] = {}

    def answer(self, body: Json) -> Json:
        """Deliver a message, to a new host if the old one turns out to be gone."""
        message = Message.parse(body)
        reply = None
        try:
            for _ in range(ATTEMPTS):
                with suppress(morphreg.LeaseLost), ExitStack() as attachment:
                    reply = self.deliver(message, attachment)
                # A reply stands even if its host was lost a moment later.
                if reply:
                    return reply
        except (morphreg.Timeout, morphreg.Unavailable, OperationalError) as error:
            raise RequestError(HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from error
        raise RequestError(HTTPStatus.SERVICE_UNAVAILABLE, "no host could be found")

    def deliver(self, message: Message, attachment: ExitStack) -> Json | None:
        """Get the host's reply, or None if nothing was done and a new host is needed."""
        instance = attachment.enter_context(
            client.instance(
                "conversation", message.conversation, lease=self.lease, timeout=LOAD_SECONDS
            )
        )
        if instance.is_host:
            loaded = Conversation(message.conversation, instance)
            loaded.load()
            self.hosted[instance.id] = loaded
            attachment.callback(self.hosted.pop, instance.id)
            instance.settle({"host": self.address})
            # The host's block outlasts this request.
            threading.Thread(
                target=self.keep, args=(loaded, attachment.pop_all()), daemon=True
            ).start()
        if conversation := self.hosted.get(instance.id):
            turn = conversation.take_turn(self.model, message.agent, message.text, message.record)
            return {**turn, "host": self.address}
        host = instance.state["host"]
        # This address, but not in `hosted`: an earlier process on the same port.
        if host != self.address and (reply := forward(host, message)):
            return reply
        instance.unfile()
        return None

    def keep(self, conversation: Conversation, attachment: ExitStack) -> None:
        """Host the conversation until it is idle or lost."""
        with suppress(morphreg.LeaseLost), attachment:
            while (left := conversation.last_used + self.idle - time.monotonic()) > 0:
                if conversation.instance.lost.wait(left):
                    return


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
    parser.add_argument("--lease", type=float, default=30, help="in seconds")
    parser.add_argument("--idle", type=float, default=300, help="seconds to keep a conversation")
    options = parser.parse_args()

    server = JsonServer(options.port)
    model = Model(options.model, options.lease)
    server.serve(Runtime(server.address, model, options.lease, options.idle).answer)


if __name__ == "__main__":
    main()
