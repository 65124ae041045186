"""Calls to the model API, limited across all processes by a morphreg pool."""

from dataclasses import dataclass
from http import HTTPStatus

from agents.db import MODEL_POOL, client
from agents.web import RequestError, post

LONGEST_WAIT = 60
LONGEST_CALL = 10


@dataclass
class Model:
    """A client of the API at `address`."""

    address: str
    lease: float

    def complete(self, messages: list[str], record: str | None) -> str:
        """Wait for room, and get the reply to the last message."""
        prompt = {"messages": messages, "record": record}
        with client.hold(MODEL_POOL, timeout=LONGEST_WAIT, lease=self.lease):
            try:
                return str(post(self.address, prompt, LONGEST_CALL)["text"])
            except OSError as error:
                raise RequestError(HTTPStatus.BAD_GATEWAY, f"the model: {error}") from error
