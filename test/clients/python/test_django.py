"""Each primitive through Django's connection, and the traps that docs/orms.md names."""

import json
import uuid
from datetime import timedelta

import pytest
from django.core.handlers.base import BaseHandler
from django.db import DatabaseError, ProgrammingError, connection, transaction

pytestmark = pytest.mark.usefixtures("_django")

MINUTE = timedelta(minutes=1)


def row(sql, *params):
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return cursor.fetchone()


@transaction.atomic
def once(key, work):
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT outcome, ticket, reply FROM morphreg.idem_begin(%s, retry => true)",
            [key],
        )
        outcome, ticket, stored = cursor.fetchone()
        if outcome != "new":
            return outcome, stored and json.loads(stored)
        reply = work()
        cursor.execute("SELECT morphreg.idem_complete(%s, %s)", [ticket, json.dumps(reply)])
        return outcome, reply


def test_an_answer_replays(name):
    assert once(name, lambda: {"order": 42}) == ("new", {"order": 42})
    assert once(name, pytest.fail) == ("replay", {"order": 42})


def test_a_rolled_back_append_leaves_no_gap(name):
    append = "SELECT seq FROM morphreg.chain_append(%s, %s, %s, %s)"
    with transaction.atomic():
        assert row(append, "memory", name, "lost", None) == (1,)
        transaction.set_rollback(True)
    assert row(append, "memory", name, "100% kept", None) == (1,)
    assert row("SELECT valid FROM morphreg.chain_verify(%s, %s)", "memory", name)[0]


def test_an_instance_is_promoted_and_released(name):
    create = "SELECT id, ticket FROM morphreg.instance_create(%s, lease => %s)"
    instance, ticket = row(create, "doc", MINUTE)
    assert row("SELECT morphreg.instance_promote(%s, %s)", ticket, name) == (True,)
    lookup = "SELECT id FROM morphreg.instance_lookup(%s, %s)"
    assert row(lookup, "doc", name) == (instance,)
    assert row("SELECT morphreg.instance_release(%s)", ticket) == ("destroyed",)


@pytest.mark.parametrize("pk", [uuid.UUID(int=7), 7, "seven"])
def test_the_ring_takes_any_primary_key(name, pk):
    assert row("SELECT morphreg.ring_admit(%s, %s, %s)", "crm", name, pk) == (True,)
    assert row("SELECT id FROM morphreg.ring_snapshot(%s, %s)", "crm", name) == (str(pk),)


def test_a_slot_ends_with_its_atomic_block(name):
    row("SELECT morphreg.pool_define(%s, %s)", name, 1)
    with transaction.atomic():
        [ticket] = row("SELECT ticket FROM morphreg.pool_open(%s, xact => true)", name)
        assert row("SELECT morphreg.guard(%s)", ticket) == (True,)
    with pytest.raises(DatabaseError) as raised:
        row("SELECT morphreg.guard(%s)", ticket)
    assert raised.value.__cause__.sqlstate == "MR001"


def test_jsonb_is_text_in_both_directions():
    create = "SELECT state FROM morphreg.instance_create('doc', %s, xact => true)"
    with pytest.raises(ProgrammingError, match="cannot adapt type 'dict'"):
        row(create, {"a": 1})
    assert row(create, json.dumps({"a": 1})) == ('{"a": 1}',)


@pytest.fixture
def as_atomic_request(monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    return BaseHandler().make_view_atomic


@pytest.mark.parametrize(
    ("decorate", "repeat"),
    [(lambda view: view, "abandoned"), (transaction.non_atomic_requests, "failed")],
)
def test_atomic_requests_undoes_what_a_failing_view_said(as_atomic_request, name, decorate, repeat):
    @decorate
    def view():
        [ticket] = row("SELECT ticket FROM morphreg.idem_begin(%s)", name)
        row("SELECT morphreg.idem_fail(%s, %s)", ticket, "card declined")
        raise TimeoutError

    with pytest.raises(TimeoutError):
        as_atomic_request(view)()
    assert row("SELECT outcome FROM morphreg.idem_begin(%s)", name) == (repeat,)


def test_atomic_requests_holds_a_chain_until_the_view_returns(as_atomic_request, admin, name):
    def free():
        lock = "SELECT morphreg.chain_try_lock('event', %s)"
        return admin.execute(lock, [name]).fetchone()[0]

    def view():
        with transaction.atomic():
            row("SELECT morphreg.chain_append('event', %s, 'x')", name)
        return free()

    assert view()
    assert not as_atomic_request(view)()
    assert free()
