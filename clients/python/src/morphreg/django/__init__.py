"""`Idempotency-Key` middleware for Django, under WSGI and ASGI.

A request with the header runs in one transaction, and that commit also publishes its response.
So the view's writes happen once, however often the request is sent.
"""

import hashlib
import inspect
import logging
from collections.abc import Callable
from contextlib import ExitStack
from http import HTTPStatus
from typing import Any

from asgiref.sync import async_to_sync, iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections, transaction
from django.http import HttpRequest, HttpResponseBase
from django.urls import Resolver404, resolve
from django.utils.module_loading import import_string
from psycopg.pq import TransactionStatus

from morphreg._calls import begin_once, complete
from morphreg._database import Database, run
from morphreg._errors import Busy, Mismatch
from morphreg._values import Id, Result, Secret, seconds
from morphreg.django._request import LONGEST_KEY, UnreadableBody, fingerprint, parse_key
from morphreg.django._response import REPLAYED_HEADERS, freeze, problem, replay

__all__ = ["IdempotencyMiddleware"]

SETTING = "MORPHREG_IDEMPOTENCY"
SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})

# These turn a request away before any work, and the client should send it again.
NOT_AN_ANSWER = frozenset({401, 403, 408, 413, 429})

View = Callable[[HttpRequest], HttpResponseBase]

log = logging.getLogger("morphreg")


def _function(name: str, value: Any) -> Callable[[HttpRequest], Any]:
    function = import_string(value) if isinstance(value, str) else value
    if not callable(function):
        raise ImproperlyConfigured(
            f"{SETTING}[{name!r}] must be a function of the request, or its dotted path."
        )
    found: Callable[[HttpRequest], Any] = (
        async_to_sync(function) if inspect.iscoroutinefunction(function) else function
    )
    return found


class IdempotencyMiddleware:
    """Runs a request with an Idempotency-Key once for each caller, and replays its response."""

    sync_capable = True
    async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        options = dict(getattr(settings, SETTING, {}))
        if "CALLER" not in options:
            raise ImproperlyConfigured(
                f"Set {SETTING}['CALLER'] to a function that says who sent a request,"
                " so that nobody gets another's response."
            )
        self._caller = _function("CALLER", options.pop("CALLER"))
        self._namespace = _function("NAMESPACE", options.pop("NAMESPACE", lambda _: "http"))
        self._alias = options.pop("DATABASE", DEFAULT_DB_ALIAS)
        ttl = options.pop("TTL", None)
        self._ttl = None if ttl is None else seconds("TTL", ttl, 0.001)
        self._headers = REPLAYED_HEADERS | {name.lower() for name in options.pop("HEADERS", ())}
        if "set-cookie" in self._headers:
            raise ImproperlyConfigured("Cookies are never replayed.")
        if options:
            raise ImproperlyConfigured(f"{SETTING} has unknown entries: {sorted(options)}")

        self.get_response = get_response
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)

    def __call__(self, request: HttpRequest) -> Any:
        if "HTTP_IDEMPOTENCY_KEY" not in request.META or request.method in SAFE_METHODS:
            return self.get_response(request)
        if not self._is_async:
            return self._handle(request, self.get_response)
        # A transaction belongs to a thread. The view's queries come back to this one.
        return sync_to_async(self._handle)(request, async_to_sync(self.get_response))

    def _handle(self, request: HttpRequest, view: View) -> HttpResponseBase:
        key = parse_key(request.META["HTTP_IDEMPOTENCY_KEY"])
        if key is None:
            return problem(
                HTTPStatus.BAD_REQUEST,
                f"Idempotency-Key must be one string of 1 to {LONGEST_KEY} printable ASCII"
                " characters.",
            )
        caller = self._caller(request)
        if caller is None or caller == "":
            return view(request)
        if isinstance(caller, bool) or not isinstance(caller, Id):
            raise TypeError(f"{SETTING}['CALLER'] must return a str, an int, a UUID or None")
        if self._is_non_atomic(request):
            return problem(
                HTTPStatus.BAD_REQUEST,
                "This endpoint does not take an Idempotency-Key, because it cannot run in one"
                " transaction.",
            )

        # A hash has a fixed length, and does not give away a caller that is itself a secret.
        owner = hashlib.sha256(str(caller).encode(errors="surrogatepass")).hexdigest()
        with ExitStack() as files:
            try:
                digest = fingerprint(request, files)
            except UnreadableBody as error:
                return problem(HTTPStatus.BAD_REQUEST, str(error))
            response = self._once(request, view, f"{owner}:{key}", digest)
            # A streamed response may still read the body.
            response._resource_closers.append(files.pop_all().close)
            return response

    def _is_non_atomic(self, request: HttpRequest) -> bool:
        try:
            match = resolve(request.path_info, getattr(request, "urlconf", None))
        except Resolver404:
            return False
        return self._alias in getattr(match.func, "_non_atomic_requests", ())

    def _once(self, request: HttpRequest, view: View, key: str, digest: str) -> HttpResponseBase:
        namespace = self._namespace(request)
        with transaction.atomic(using=self._alias):
            database = run(Database.of(connections[self._alias], blocking=True))
            try:
                begun = run(begin_once(database, key, digest, namespace, "http", self._ttl, 0))
            except Busy:
                return problem(
                    HTTPStatus.CONFLICT,
                    "The first request with this Idempotency-Key is still running.",
                    headers={"Retry-After": "1"},
                )
            except Mismatch:
                return problem(
                    HTTPStatus.UNPROCESSABLE_ENTITY,
                    "This Idempotency-Key was used for a different request.",
                )
            if isinstance(begun, Result):
                return replay(request, begun.reply)
            return self._settle(database, begun, request, view(request))

    def _settle(
        self, database: Database, ticket: Secret, request: HttpRequest, response: HttpResponseBase
    ) -> HttpResponseBase:
        # Django has already turned a view's exception into a response, so atomic() cannot see it.
        status = response.status_code
        broken = (
            transaction.get_rollback(self._alias)
            or database.driver.info.transaction_status != TransactionStatus.INTRANS
        )
        if broken or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            transaction.set_rollback(True, self._alias)
            if status < HTTPStatus.BAD_REQUEST:
                log.error(
                    "%r reported success from a failed transaction; a query whose error is caught"
                    " needs an atomic() block of its own",
                    request.path,
                )
                return problem(
                    HTTPStatus.INTERNAL_SERVER_ERROR,
                    "The request's transaction failed, and nothing was saved.",
                )
        elif status in NOT_AN_ANSWER:
            # With a commit, or a client could use the header to undo a count of failed logins.
            run(database.rows("SELECT morphreg.idem_release(%s::text)", ticket))
        else:
            run(complete(database, ticket, freeze(request, response, self._headers)))
        return response
