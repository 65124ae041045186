"""A response as it is stored, and as a repeat gets it."""

import base64
import gzip
import json
import re
import zlib
from collections.abc import Callable, Container
from http import HTTPStatus
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse

# morphreg stores up to 1 MB, and base64 adds a third.
LARGEST_KEPT_BODY = 512 * 1024
LARGEST_REPLY = 1_000_000

# Those that describe the result. Any other may belong to one exchange, as a request's id does.
REPLAYED_HEADERS = frozenset(
    {
        "cache-control",
        "content-disposition",
        "content-encoding",
        "content-language",
        "content-location",
        "content-security-policy",
        "content-type",
        "etag",
        "last-modified",
        "link",
        "location",
        "vary",
        "x-content-type-options",
    }
)

DECODERS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": gzip.decompress,
    "deflate": zlib.decompress,
}


def problem(status: HTTPStatus, detail: str, headers: dict[str, str] | None = None) -> HttpResponse:
    return JsonResponse(
        {"title": status.phrase, "status": status.value, "detail": detail},
        status=status.value,
        content_type="application/problem+json",
        headers=headers,
    )


def _accepts(request: HttpRequest, encoding: str) -> bool:
    for choice in request.headers.get("Accept-Encoding", "").lower().split(","):
        name, _, weight = choice.replace(" ", "").partition(";")
        if name and name == encoding:
            return not re.fullmatch(r"q=0(\.0*)?", weight)
    return False


def freeze(request: HttpRequest, response: HttpResponseBase, replayed: Container[str]) -> str:
    status = int(response.status_code)
    if response.streaming:
        return json.dumps({"status": status, "not_kept": "a streamed response"})
    if len(response.content) <= LARGEST_KEPT_BODY:
        headers = {name: value for name, value in response.items() if name.lower() in replayed}
        encoding = response.get("Content-Encoding", "").lower()
        stored = json.dumps(
            {
                "status": status,
                "headers": headers,
                "body": base64.b64encode(response.content).decode(),
                "negotiated": encoding if _accepts(request, encoding) else None,
            }
        )
        if len(stored) <= LARGEST_REPLY:
            return stored
    too_large = f"a response of more than {LARGEST_KEPT_BODY} bytes"
    return json.dumps({"status": status, "not_kept": too_large})


def replay(request: HttpRequest, stored: dict[str, Any]) -> HttpResponse:
    answered = f"The request was answered with status {stored['status']}"
    if "not_kept" in stored:
        return problem(HTTPStatus.GONE, f"{answered}, but {stored['not_kept']} is not kept.")
    response = HttpResponse(base64.b64decode(stored["body"]), status=stored["status"])
    del response["Content-Type"]
    for name, value in stored["headers"].items():
        response[name] = value
    response["Idempotent-Replayed"] = "true"

    encoding = stored["negotiated"]
    if encoding and not _accepts(request, encoding):
        if encoding not in DECODERS:
            return problem(
                HTTPStatus.NOT_ACCEPTABLE, f"{answered}. Accept the encoding {encoding} to get it."
            )
        response.content = DECODERS[encoding](response.content)
        del response["Content-Encoding"]
    return response
