"""JSON over HTTP on the loopback interface, for the runtime and the stand-in model."""

import json
import sys
from collections.abc import Callable
from http import HTTPStatus
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

HOST = "127.0.0.1"

Json = dict[str, Any]


class RequestError(Exception):
    """A request that gets an error status."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class JsonServer(ThreadingHTTPServer):
    """Answers each POST with a function of its body."""

    request_queue_size = 128
    answer: Callable[[Json], Json]

    def __init__(self, port: int) -> None:
        super().__init__((HOST, port), _Handler)
        self.address = f"{HOST}:{self.server_port}"

    def serve(self, answer: Callable[[Json], Json]) -> None:
        """Say where the server listens, and serve until killed."""
        self.answer = answer
        sys.stdout.write(f"listening on {self.address}\n")
        sys.stdout.flush()
        self.serve_forever()


class _Handler(BaseHTTPRequestHandler):
    server: JsonServer

    def do_POST(self) -> None:
        try:
            status, reply = HTTPStatus.OK.value, self.server.answer(self.read_object())
        except RequestError as error:
            status, reply = error.status, {"error": str(error)}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode() + b"\n")

    def read_object(self) -> Json:
        try:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        except (TypeError, ValueError):
            body = None
        if not isinstance(body, dict):
            raise RequestError(HTTPStatus.BAD_REQUEST, "the body must be a JSON object")
        return body


def post(address: str, body: Json, timeout: float) -> Json:
    """Send a request. ConnectionRefusedError means that it certainly did not arrive."""
    connection = HTTPConnection(address, timeout=timeout)
    try:
        connection.request("POST", "/", json.dumps(body))
        response = connection.getresponse()
        reply: Json = json.load(response)
    finally:
        connection.close()
    if response.status != HTTPStatus.OK:
        raise RequestError(response.status, reply["error"])
    return reply
