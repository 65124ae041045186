"""The example agent runtime: several processes behind PgBouncer, and a strict model."""

import json
from datetime import timedelta
from itertools import cycle

import pytest
from agents.runtime import IDLE_SECONDS, Message, Runtime
from support import post, wait_for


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
    assert admin.execute(lookup, [name]).fetchone() == (1,)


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
    capacity = "SELECT slots, in_use FROM morphreg.pool_capacity('model-api')"
    assert admin.execute(capacity).fetchone() == (2, 0)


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


@pytest.mark.usefixtures("start_runtime")
@pytest.mark.parametrize("end", ["idle", "lapsed"])
def test_a_host_keeps_a_conversation_until_it_is_idle_or_lost(admin, name, end):
    def is_filed():
        lookup = "SELECT 1 FROM morphreg.instance_lookup('conversation', %s)"
        return bool(admin.execute(lookup, [name]).fetchone())

    runtime = Runtime("127.0.0.1:0", model=None, lease=timedelta(minutes=10))
    instance = runtime.acquire(Message(name, name, "Hello"))
    runtime.renew_all()
    assert is_filed()

    if end == "idle":
        runtime.hosted[instance.id].last_used -= IDLE_SECONDS + 1
    else:
        runtime.lease = timedelta(milliseconds=1)
        runtime.renew_all()
        wait_for(lambda: not is_filed())
    runtime.renew_all()
    assert (runtime.hosted, is_filed()) == ({}, False)


@pytest.mark.parametrize(
    "fields",
    [{"text": None}, {"text": 7}, {"text": "\0"}, {"agent": "a" * 201}, {"x": "y"}],
)
def test_a_bad_message_is_refused(hosts, admin, name, fields):
    assert send(hosts[0], name, **fields)[0] == 400
    assert audit(admin, name) == []
