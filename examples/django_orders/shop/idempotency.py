"""Idempotency-Key middleware for Django on PostgreSQL with morphreg.

Copy this file and list IdempotencyMiddleware in MIDDLEWARE, after
AuthenticationMiddleware. A request that has the header runs in one transaction
on the default database, and that commit also publishes its response. So the
view's writes happen once however often the request is sent. Effects outside
that database are not covered: a request that died is run again.
"""

import base64
import hashlib
import json
import re
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from django.db import connection, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse

SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})
VALID_KEY = re.compile(r"[ -~]{1,255}")

# morphreg stores up to 1 MB, and base64 adds a third.
LARGEST_KEPT_BODY = 512 * 1024

# These turn a request away before any work, and the client should send it again.
NOT_AN_ANSWER = frozenset(
    {HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.TOO_MANY_REQUESTS}
)


class IdempotencyMiddleware:
    """Runs a request with an Idempotency-Key once, and replays its response."""

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponseBase]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponseBase:
        """Answer from the view, from the stored response, or with a refusal."""
        key = request.headers.get("Idempotency-Key")
        if key is None or request.method in SAFE_METHODS:
            return self.get_response(request)
        if not VALID_KEY.fullmatch(key):
            return _problem(
                HTTPStatus.BAD_REQUEST,
                "Idempotency-Key must be 1 to 255 printable ASCII characters.",
            )

        arguments = [key, _fingerprint(request), _namespace(request)]
        with transaction.atomic():
            # retry is safe because a dead attempt's writes were rolled back with it.
            outcome, ticket, reply = _query(
                "SELECT outcome, ticket, reply::text"
                " FROM morphreg.idem_begin(%s, %s, %s, retry => true)",
                arguments,
            )
            if outcome != "new":
                return _answer_repeat(outcome, reply)
            response = self.get_response(request)
            _settle(ticket, response)
            return response


def _query(sql: str, params: list[str | None]) -> tuple[Any, ...]:
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return tuple(cursor.fetchone())


def _fingerprint(request: HttpRequest) -> str:
    target = f"{request.method} {request.get_full_path()}\n"
    return hashlib.sha256(target.encode() + request.body).hexdigest()


def _namespace(request: HttpRequest) -> str:
    """Keep callers apart, so that a guessed key does not reveal another's response."""
    user = getattr(request, "user", None)
    if user is not None and user.is_authenticated:
        return f"http:user:{user.pk}"
    # Token authentication usually happens in the view, after this has run.
    credentials = request.headers.get("Authorization", "")
    return f"http:token:{hashlib.sha256(credentials.encode()).hexdigest()}"


def _settle(ticket: str, response: HttpResponseBase) -> None:
    # Django has already turned a view's exception into a response, so atomic()
    # does not see it.
    if response.status_code >= HTTPStatus.INTERNAL_SERVER_ERROR or transaction.get_rollback():
        transaction.set_rollback(True)
    elif response.status_code in NOT_AN_ANSWER:
        # Commit, or a client could use the header to undo a failed-login counter.
        _query("SELECT morphreg.idem_release(%s)", [ticket])
    else:
        _query("SELECT morphreg.idem_complete(%s, %s)", [ticket, _freeze(response)])


def _freeze(response: HttpResponseBase) -> str | None:
    if response.streaming or len(response.content) > LARGEST_KEPT_BODY:
        return None
    return json.dumps(
        {
            "status": response.status_code,
            "headers": dict(response.headers),
            "body": base64.b64encode(response.content).decode(),
        }
    )


def _answer_repeat(outcome: str, reply: str | None) -> HttpResponse:
    if outcome == "busy":
        response = _problem(HTTPStatus.CONFLICT, "The first request is still running.")
        response["Retry-After"] = "1"
        return response
    if outcome == "mismatch":
        return _problem(
            HTTPStatus.UNPROCESSABLE_ENTITY,
            "This Idempotency-Key was used for a different request.",
        )
    if reply is None:
        return _problem(HTTPStatus.GONE, "The request was processed; its response was not kept.")
    stored = json.loads(reply)
    return HttpResponse(
        base64.b64decode(stored["body"]),
        status=stored["status"],
        headers={**stored["headers"], "Idempotent-Replayed": "true"},
    )


def _problem(status: HTTPStatus, detail: str) -> HttpResponse:
    return JsonResponse(
        {"title": status.phrase, "status": status.value, "detail": detail},
        status=status,
        content_type="application/problem+json",
    )
