"""A stand-in for a model API: slow, and strict about concurrent calls."""

import argparse
import threading
import time
from http import HTTPStatus

from agents.web import Json, JsonServer, RequestError

THINKING_SECONDS = 0.05


def main() -> None:
    """Serve completions, and 429 to any call over the limit."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--limit", type=int, default=2, help="concurrent calls")
    options = parser.parse_args()
    calls = threading.Semaphore(options.limit)

    def complete(prompt: Json) -> Json:
        if not calls.acquire(blocking=False):
            raise RequestError(HTTPStatus.TOO_MANY_REQUESTS, "too many calls at once")
        time.sleep(THINKING_SECONDS)
        calls.release()
        subject = prompt["record"] or "nothing in particular"
        return {"text": f"Message {len(prompt['messages'])} is about {subject}."}

    JsonServer(options.port).serve(complete)


if __name__ == "__main__":
    main()
