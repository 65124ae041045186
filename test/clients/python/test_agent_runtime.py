"""The example agent runtime: several processes behind PgBouncer, and a strict model."""

import json
import threading
from itertools import cycle
from unittest.mock import ANY

import pytest
from agents.web import JsonServer
from support import PATIENCE, load, post, value, wait_for

LOOKUP = "SELECT id FROM morphreg.instance_lookup('conversation', %s)"


@pytest.fixture(scope="module")
def start_runtime(start):
    model = start("agent_runtime", "-m", "agents.fake_model", "--limit=2")
    start("agent_runtime", "-m", "agents.db").finish()
    command = ["-m", "agents.runtime", f"--model={model.address()}"]
    # A long lease, so that it is never the clock that moves a conversation.
    return lambda *options: start("agent_runtime", *command, "--lease=600", *options)


@pytest.fixture(scope="module")
def hosts(start_runtime):
    return [runtime.address() for runtime in [start_runtime() for _ in range(3)]]


def send(host, conversation, **fields):
    message = {"agent": conversation, "conversation": conversation, "text": "Hello"}
    response = post(host, "/", json.dumps({**message, **fields}))
    return response.status, json.loads(response.body)


def say(host, conversation, **fields):
    status, reply = send(host, conversation, **fields)
    assert status == 200, reply
    return reply


def audit(admin, agent):
    """The agent's chain, which must verify, as (conversation, turn) pairs."""
    verify = "SELECT valid FROM morphreg.chain_verify('event', %s)"
    assert admin.execute(verify, [agent]).fetchone() == (True,)
    records = admin.execute(
        "SELECT thread_id, content FROM morphreg.chain_records WHERE agent_id = %s ORDER BY seq",
        [agent],
    )
    return [(thread, json.loads(content)["turn"]) for thread, content in records]


def test_racing_messages_reach_one_live_conversation(hosts, threads, admin, name):
    replies = list(threads.map(say, hosts * 6, cycle([name])))
    assert len({reply["host"] for reply in replies}) == 1
    assert sorted(reply["turn"] for reply in replies) == list(range(1, 19))
    assert audit(admin, name) == [(name, turn) for turn in range(1, 19)]
    lookup = "SELECT attachments FROM morphreg.instance_lookup('conversation', %s)"
    wait_for(lambda: value(admin, lookup, name) == 1)


def test_a_burst_stays_within_the_models_limit(hosts, threads, admin, name):
    # The model answers 429 to a third call, and say() would fail on it.
    conversations = [f"{name}-{number}" for number in range(48)]
    replies = threads.map(
        lambda host, conversation: say(host, conversation, agent=name),
        cycle(hosts),
        conversations,
    )
    assert {reply["host"] for reply in replies} == set(hosts)
    assert sorted(audit(admin, name)) == sorted((each, 1) for each in conversations)
    wait_for(lambda: load(admin, "model-api") == (0, 0))


def test_references_resolve_within_their_conversation(hosts, name):
    host = cycle(hosts)

    def about(record):
        return say(next(host), name, record=record)["reply"].partition(" about ")[2]

    ambiguous = (409, {"error": "did you mean Acme Corp or Acme Labs?"})
    assert send(next(host), name, record="acme") == ambiguous
    assert about("acme labs") == "Acme Labs."
    assert about("globex") == about("that record") == "Globex."
    assert about("acme") == about("that record") == "Acme Labs."
    assert send(next(host), f"{name}-other", record="that record")[0] == 404


@pytest.mark.parametrize("restarted", [False, True])
def test_a_killed_hosts_conversation_carries_on(
    start_runtime, hosts, threads, admin, name, restarted
):
    doomed = start_runtime()
    address = doomed.address()
    assert say(address, name, record="initech")["host"] == address
    doomed.kill()
    if restarted:
        hosts = [start_runtime(f"--port={address.split(':')[1]}").address()] * 3

    replies = list(threads.map(lambda h: say(h, name, record="that record"), hosts))
    assert len({reply["host"] for reply in replies}) == 1
    assert sorted(reply["reply"] for reply in replies) == [
        f"Message {turn} is about Initech." for turn in (2, 3, 4)
    ]
    assert audit(admin, name) == [(name, turn) for turn in (1, 2, 3, 4)]


def test_a_host_that_lost_its_conversation_cannot_commit_a_turn(hosts, threads, admin, name):
    say(hosts[0], name)
    with admin.transaction():
        # Stall the old host in its search for the record.
        admin.execute("LOCK records")
        stale = threads.submit(say, hosts[0], name, record="globex")
        blocked = "SELECT 1 FROM pg_locks WHERE relation = 'records'::regclass AND NOT granted"
        wait_for(lambda: admin.execute(blocked).fetchone())
        admin.execute(
            "SELECT morphreg.instance_evict(id) FROM morphreg.instance_lookup('conversation', %s)",
            [name],
        )
        assert say(hosts[1], name)["turn"] == 2
    assert (stale.result()["host"], stale.result()["turn"]) == (hosts[1], 3)
    assert audit(admin, name) == [(name, turn) for turn in (1, 2, 3)]


def test_an_idle_conversation_is_let_go(start_runtime, hosts, admin, name):
    say(start_runtime("--idle=0.5").address(), name)
    wait_for(lambda: not value(admin, LOOKUP, name))
    assert say(hosts[0], name) == {"turn": 2, "reply": ANY, "host": hosts[0]}


class HeldModel:
    """A model API whose calls last for as long as a test likes."""

    def __init__(self):
        self.server = JsonServer(0)
        self.answers = threading.Event()
        self.calls = []
        self.most = 0
        threading.Thread(target=self.server.serve, args=[self.complete], daemon=True).start()

    def complete(self, prompt):
        self.calls.append(prompt)
        self.most = max(self.most, len(self.calls))
        self.answers.wait(PATIENCE)
        self.calls.remove(prompt)
        return {"text": "So be it."}


def test_limits_and_hosts_hold_through_a_restart_and_a_killed_worker(start, new_server, threads):
    server, model = new_server(), HeldModel()
    server.behind_pgbouncer()
    start("agent_runtime", "-m", "agents.db", **server.env).finish()
    command = ["-m", "agents.runtime", f"--model={model.server.address}", "--lease=8"]
    workers = [start("agent_runtime", *command, **server.env) for _ in range(3)]
    doomed, second, third = (worker.address() for worker in workers)

    def waiting():
        return server.sql("SELECT waiting FROM morphreg.pool_capacity('model-api')")

    model.answers.set()
    homes = {"a": doomed, "b": second, "c": third, "d": doomed}
    for conversation, host in homes.items():
        assert say(host, conversation)["host"] == host
    ids = [server.sql(LOOKUP, conversation) for conversation in homes]

    # Two calls are running and two are queued when the server crashes.
    model.answers.clear()
    turns = [threads.submit(say, second, conversation) for conversation in homes]
    wait_for(lambda: len(model.calls) == 2 and waiting() == 2)
    server.restart()
    wait_for(lambda: waiting() == 2 or model.most > 2)
    model.answers.set()
    assert [(t.result()["turn"], t.result()["host"]) for t in turns] == [
        (2, host) for host in homes.values()
    ]
    assert [server.sql(LOOKUP, conversation) for conversation in homes] == ids

    # A worker dies in mid-call. Its room is taken until its lease lapses, and then comes back.
    model.answers.clear()
    dying = threads.submit(say, doomed, "a")
    wait_for(lambda: len(model.calls) == 1)
    workers[0].kill()
    assert isinstance(dying.exception(), ConnectionError)
    turns = [threads.submit(say, host, "a") for host in (second, third) * 2]
    turns.append(threads.submit(say, third, "b"))
    wait_for(lambda: len(model.calls) > 1 and waiting() or model.most > 2)
    model.answers.set()
    assert sorted(turn.result()["turn"] for turn in turns[:4]) == [3, 4, 5, 6]
    assert len({turn.result()["host"] for turn in turns[:4]}) == 1
    assert turns[4].result()["host"] == second
    assert model.most == 2
    with server.connect() as db:
        assert audit(db, "a") == [("a", turn) for turn in range(1, 7)]
        wait_for(lambda: load(db, "model-api") == (0, 0))
    model.server.shutdown()
    model.server.server_close()


@pytest.mark.parametrize(
    "fields",
    [{"text": None}, {"text": 7}, {"text": "\0"}, {"agent": "a" * 201}, {"x": "y"}],
)
def test_a_bad_message_is_refused(hosts, admin, name, fields):
    assert send(hosts[0], name, **fields)[0] == 400
    assert audit(admin, name) == []
