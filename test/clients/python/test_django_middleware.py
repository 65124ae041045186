"""The example's middleware around views that the shop does not have."""

from types import SimpleNamespace

import pytest
from django.core.handlers.exception import convert_exception_to_response
from django.db import connection, transaction
from django.http import HttpResponse, StreamingHttpResponse
from django.test import RequestFactory
from shop.idempotency import LARGEST_KEPT_BODY, IdempotencyMiddleware

pytestmark = pytest.mark.usefixtures("_django")


class Site:
    """One view, which writes a row and then returns respond()."""

    def __init__(self, name):
        self.name = name
        self.respond = HttpResponse
        self.handle = IdempotencyMiddleware(convert_exception_to_response(self.view))

    def view(self, _request):
        with connection.cursor() as cursor:
            cursor.execute("SELECT morphreg.chain_append('event', %s, '')", [self.name])
        return self.respond()

    def send(self, method="POST", path="/", user=None, headers=None):
        headers = {"Idempotency-Key": self.name, **(headers or {})}
        request = RequestFactory().generic(method, path, headers=headers)
        request.user = SimpleNamespace(pk=user, is_authenticated=user is not None)
        return self.handle(request)

    def committed_runs(self):
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT count(*) FROM morphreg.chain_records WHERE agent_id = %s",
                [self.name],
            )
            return cursor.fetchone()[0]


@pytest.fixture
def site(name):
    return Site(name)


def test_a_view_that_raises_is_undone_and_runs_again(site):
    site.respond = lambda: 1 / 0
    assert (site.send().status_code, site.committed_runs()) == (500, 0)
    site.respond = HttpResponse
    assert (site.send().status_code, site.committed_runs()) == (200, 1)


def test_a_response_is_not_kept_if_the_view_asked_for_a_rollback(site):
    site.respond = lambda: transaction.set_rollback(True) or HttpResponse(status=400)
    assert (site.send().status_code, site.committed_runs()) == (400, 0)
    site.respond = HttpResponse
    assert site.send().status_code == 200


@pytest.mark.parametrize("status", [401, 403, 429])
def test_a_refusal_commits_but_is_not_replayed(site, status):
    site.respond = lambda: HttpResponse(status=status)
    assert (site.send().status_code, site.committed_runs()) == (status, 1)
    site.respond = HttpResponse
    assert (site.send().status_code, site.committed_runs()) == (200, 2)


def test_the_largest_binary_body_replays_with_its_headers(site):
    body = bytes(range(256)) * (LARGEST_KEPT_BODY // 256)
    site.respond = lambda: HttpResponse(body, status=201, headers={"Location": "/7"})
    site.send()
    repeat = site.send()
    assert (repeat.status_code, repeat["Location"], repeat.content) == (201, "/7", body)
    assert site.committed_runs() == 1


@pytest.mark.parametrize(
    "response",
    [
        lambda: HttpResponse(bytes(LARGEST_KEPT_BODY + 1)),
        lambda: StreamingHttpResponse([b"x"]),
    ],
)
def test_a_response_that_cannot_be_kept_still_runs_once(site, response):
    site.respond = response
    assert [site.send().status_code for _ in range(2)] == [200, 410]
    assert site.committed_runs() == 1


def test_callers_do_not_share_keys(site):
    tokens = [{"headers": {"Authorization": f"Bearer {token}"}} for token in "ab"]
    callers = [{}, {"user": 1}, {"user": 2}, *tokens]
    for caller in callers * 2:
        site.send(**caller)
    assert site.committed_runs() == len(callers)


@pytest.mark.parametrize("change", [{"method": "PUT"}, {"path": "/?again"}])
def test_the_method_and_url_are_part_of_the_request(site, change):
    site.send()
    assert site.send(**change).status_code == 422


def test_a_get_ignores_the_key(site):
    site.send("GET")
    site.send("GET")
    assert site.committed_runs() == 2


@pytest.mark.parametrize("key", ["", "k" * 256, "a\0b", "é"])
def test_a_bad_key_is_refused_before_the_view(site, key):
    assert site.send(headers={"Idempotency-Key": key}).status_code == 400
    assert site.committed_runs() == 0
