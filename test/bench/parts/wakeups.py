"""Wake-ups for each hand-over among 300 waiters, as the kernel counts them."""

import re
import time
from contextlib import ExitStack
from pathlib import Path

import servers
from report import heading, judged, row

WAITERS = 300
HAND_OVERS = 100
MOST_WAKEUPS = 3

OPEN = "SELECT ticket FROM pool_open('p', wait => '1 h', lease => '30 min')"
CLOSE = "SELECT pool_close(%s)"
BEGIN = "SELECT ticket FROM idem_begin('{0}', wait => '1 h', durable => {0})"
RELEASE = "SELECT idem_release(%s)"
ACQUIRE = "SELECT ticket FROM instance_acquire('t', 'k', wait => '1 h')"

# A label, what to do first, the call that waits, and how its holder lets the next one in.
CASES = [
    ("a pool", "SELECT pool_define('p', 1)", OPEN, CLOSE),
    (
        "a pool with a placement out",
        "SELECT pool_define('p', 2), pool_admit('p', 'node', 'run', lease => '1 h')",
        OPEN,
        CLOSE,
    ),
    ("a non-durable key", "", BEGIN.format("false"), RELEASE),
    ("a durable key", "", BEGIN.format("true"), RELEASE),
    ("an instance", "", ACQUIRE, "SELECT instance_settle(%s, false)"),
]


def switches_once_asleep(connection):
    status = Path(f"/proc/{connection.info.backend_pid}/status")
    while "\nState:\tS" not in (text := status.read_text()):
        time.sleep(0.001)
    return int(re.search(r"^voluntary_ctxt_switches:\s+(\d+)", text, re.MULTILINE)[1])


def start_waiting(db, waiter, query):
    waiter.pgconn.send_query(query.encode())
    waits = "SELECT wait_event_type = 'Extension' FROM pg_stat_activity WHERE pid = %s"
    while not db.execute(waits, [waiter.info.backend_pid]).fetchone()[0]:
        time.sleep(0.001)


def collect(waiter):
    result = waiter.pgconn.get_result()
    waiter.pgconn.get_result()
    return result


def wakeups(db, waiters, queries, hand_over):
    """hand_over(n, what the last one got) must end the wait of the nth waiter."""
    for waiter, query in zip(waiters, queries, strict=True):
        start_waiting(db, waiter, query)
    before = sum(map(switches_once_asleep, waiters))
    got = None
    for number, waiter in enumerate(waiters[:HAND_OVERS]):
        hand_over(number, got)
        got = collect(waiter).get_value(0, 0).decode()
        # Or one wake-up might serve for two hand-overs.
        switches_once_asleep(waiters[number + 1])
    after = sum(map(switches_once_asleep, waiters))
    for waiter in reversed(waiters[HAND_OVERS:]):
        waiter.cancel()
        collect(waiter)
    db.execute("SELECT reset()")
    return (after - before) / HAND_OVERS


def in_line(db, waiters, prepare, query, give_up):
    db.execute(prepare)
    (first,) = db.execute(query).fetchone()
    return wakeups(
        db, waiters, [query] * WAITERS, lambda _, ticket: db.execute(give_up, [ticket or first])
    )


def schedulers(db, waiters):
    """Each waits for a node of its own run, held in a pool of its own."""
    tickets = []
    for name in map(str, range(WAITERS)):
        db.execute("SELECT pool_define(%s, 1)", [name])
        tickets += db.execute("SELECT ticket FROM pool_open(%s)", [name]).fetchone()
        db.execute("SELECT pool_admit(%s, 'node', %s)", [name, name])
    queries = [f"SELECT pool_wait('{run}', '1 h')" for run in range(WAITERS)]
    return wakeups(db, waiters, queries, lambda number, _: db.execute(CLOSE, [tickets[number]]))


def run(_, options):
    heading(f"{WAITERS} callers wait for", "Wake-ups a hand-over")
    # Without fsync, a backend sleeps for nothing but its turn.
    settings = {"max_connections": WAITERS + 10, "search_path": "morphreg", "fsync": "off"}
    with servers.cluster(settings) as host, ExitStack() as stack:
        db, *waiters = (stack.enter_context(servers.connect(host)) for _ in range(WAITERS + 1))
        for label, *case in CASES:
            row(label, judged(in_line(db, waiters, *case), at_most=MOST_WAKEUPS))
        row("their runs, in `pool_wait`", judged(schedulers(db, waiters), at_most=MOST_WAKEUPS))
