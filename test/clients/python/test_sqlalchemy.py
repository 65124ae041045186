"""Each primitive through SQLAlchemy and psycopg, and the traps that docs/orms.md names."""

import uuid
from datetime import timedelta

import pytest
from sqlalchemy import NullPool, create_engine, func, literal, select, text
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

MINUTE = timedelta(minutes=1)
morphreg = func.morphreg


@pytest.fixture(scope="module")
def engine():
    engine = create_engine("postgresql+psycopg://", connect_args={"prepare_threshold": None})
    yield engine
    engine.dispose()


@pytest.fixture
def db(engine):
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        yield connection


def row(db, function, *columns):
    return db.execute(select(function.table_valued(*columns))).one()


def open_slot(db, identity):
    return db.execute(
        text("SELECT * FROM morphreg.pool_open(:identity, lease => :lease)"),
        {"identity": identity, "lease": MINUTE},
    ).one()


def sqlstate(db, *statement):
    with pytest.raises(DBAPIError) as raised:
        db.execute(*statement)
    return raised.value.orig.sqlstate


def once(engine, key, work):
    with Session(engine) as session, session.begin():
        begun = session.execute(
            text("SELECT * FROM morphreg.idem_begin(:key, retry => true)"), {"key": key}
        ).one()
        if begun.outcome != "new":
            return begun.outcome, begun.reply
        reply = work(session)
        complete = func.morphreg.idem_complete(begun.ticket, literal(reply, JSONB))
        session.execute(select(complete))
        return begun.outcome, reply


def test_failed_work_runs_again_and_finished_work_replays(engine, name):
    with pytest.raises(DBAPIError, match="division by zero"):
        once(engine, name, lambda session: session.scalar(text("SELECT 1 / 0")))
    assert once(engine, name, lambda _: {"order": 42}) == ("new", {"order": 42})
    assert once(engine, name, pytest.fail) == ("replay", {"order": 42})


def test_chain_records_link_and_verify(db, name):
    first = row(db, morphreg.chain_append("event", name, "één", None), "hash")
    second = row(db, morphreg.chain_append("event", name, "twee"), "hash", "prev_hash")
    assert second.prev_hash == first.hash
    verify = morphreg.chain_verify("event", name, None, 2, second.hash)
    assert row(db, verify, "valid", "total_records") == (True, 2)


def test_two_holders_share_an_instance(db, name):
    state = literal({"host": "a"}, JSONB)
    acquire = morphreg.instance_acquire("doc", name, state, None, None, MINUTE)
    first = row(db, acquire, "id", "ticket")
    assert db.scalar(select(morphreg.instance_settle(first.ticket, True)))
    second = row(db, acquire, "id", "created", "state", "ticket")
    assert second[:3] == (first.id, False, {"host": "a"})
    assert db.scalar(select(morphreg.instance_release(first.ticket))) == "retained"
    assert db.scalar(select(morphreg.instance_release(second.ticket))) == "destroyed"


@pytest.mark.parametrize("record", [uuid.UUID(int=7), 7, 2**40, "seven"])
def test_the_ring_takes_any_kind_of_id(db, name, record):
    assert db.scalar(select(morphreg.ring_admit("crm", name, record, "Acme Corp")))
    resolve = morphreg.ring_resolve("crm", name, "acme")
    assert row(db, resolve, "id", "confidence") == (str(record), 0.7)


def test_a_slot_is_renewed_closed_and_then_refused(db, name):
    assert db.scalar(select(morphreg.pool_define(name, 1)))
    ticket = open_slot(db, name).ticket
    assert open_slot(db, name).hold["identity"] == name
    assert db.scalar(select(morphreg.renew(ticket, MINUTE)))
    assert db.scalar(select(morphreg.pool_close(ticket)))
    assert sqlstate(db, select(morphreg.guard(ticket))) == "MR001"


def test_closing_without_a_commit_undoes_the_calls(engine, db, name):
    db.execute(select(morphreg.pool_define(name, 1)))
    with Session(engine) as session:
        ticket = open_slot(session, name).ticket
        assert session.scalar(select(morphreg.ring_admit("crm", name, 7)))
        assert row(session, morphreg.idem_begin(name), "outcome") == ("new",)
    assert not db.scalar(select(morphreg.renew(ticket, MINUTE)))
    assert db.scalar(select(morphreg.ring_clear("crm", name))) == 0
    assert row(db, morphreg.idem_begin(name), "outcome") == ("abandoned",)


def test_a_pooled_connection_keeps_its_tickets(direct, db, name):
    db.execute(select(morphreg.pool_define(name, 1)))
    pooled = create_engine("postgresql+psycopg://", connect_args=direct)
    with Session(pooled) as session, session.begin():
        assert row(session, morphreg.pool_open(name), "outcome") == ("slot",)
    assert open_slot(db, name).outcome == "exhausted"
    pooled.dispose()


def test_func_sends_a_string_as_varchar(db, name):
    assert sqlstate(db, select(morphreg.renew(name, "1 minute"))) == "42883"
    assert sqlstate(db, select(morphreg.idem_complete(name, "{}"))) == "42883"


def test_a_row_is_not_split_into_columns_without_table_valued(db, name):
    append = morphreg.chain_append("event", name, "x")
    assert len(db.execute(select(append)).one()) == 1
    assert row(db, append, "seq", "hash").seq == 2


def test_text_does_not_bind_a_name_before_a_double_colon(db):
    create = "SELECT state FROM morphreg.instance_create('doc', {}, xact => true)"
    params = {"state": '{"a": 1}'}
    assert sqlstate(db, text(create.format(":state::jsonb")), params) == "42601"
    assert db.scalar(text(create.format("CAST(:state AS jsonb)")), params) == {"a": 1}


@pytest.mark.parametrize("hidden", [False, True])
def test_an_error_shows_the_ticket_unless_parameters_are_hidden(name, hidden):
    engine = create_engine("postgresql+psycopg://", hide_parameters=hidden, poolclass=NullPool)
    with engine.connect() as db, pytest.raises(DBAPIError) as raised:
        db.execute(select(morphreg.guard(name)))
    assert (name not in str(raised.value)) == hidden
