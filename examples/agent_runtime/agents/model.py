"""Calls to the model API, limited across all processes by a morphreg pool."""

import threading
from datetime import timedelta
from http import HTTPStatus

from agents.db import MODEL_CALLS, MODEL_POOL, call_and_commit
from agents.web import RequestError, post

LONGEST_WAIT = timedelta(seconds=30)
LONGEST_CALL = timedelta(seconds=10)


class Model:
    """A client of the API at `address`."""

    def __init__(self, address: str) -> None:
        self.address = address
        # A waiter occupies one of PgBouncer's server connections. If waiters
        # took them all, nobody could close a slot.
        self.callers = threading.Semaphore(MODEL_CALLS)

    def complete(self, messages: list[str], record: str | None) -> str:
        """Wait for a slot, and get the reply to the last message."""
        with self.callers:
            # A lease, so that no connection is tied up while the model thinks.
            slot = call_and_commit(
                "pool_open",
                identity=MODEL_POOL,
                wait=LONGEST_WAIT,
                lease=2 * LONGEST_CALL,
            )
            if slot.outcome == "exhausted":
                raise RequestError(HTTPStatus.SERVICE_UNAVAILABLE, "the model is busy")
            try:
                prompt = {"messages": messages, "record": record}
                return str(post(self.address, prompt, LONGEST_CALL.total_seconds())["text"])
            except OSError as error:
                raise RequestError(
                    HTTPStatus.BAD_GATEWAY, f"the model did not answer: {error}"
                ) from error
            finally:
                call_and_commit("pool_close", ticket=slot.ticket)
