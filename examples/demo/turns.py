"""The demo's scene for the queue and watch."""

from concurrent.futures import ThreadPoolExecutor

from clients import Client, connect, report, row, scene, value, wait_for_waiters

PLACES = 4

# Each task's priority and weight, in the order of their arrival.
TASKS = {"backfill": (0, 4), "report": (0, 3), "digest": (0, 2), "ping": (0, 1), "chat": (9, 1)}


def turns(db: Client) -> None:
    scene(f"The queue: {len(TASKS)} tasks want {PLACES} places, and one connection waits for all")
    value(db, "SELECT morphreg.pool_define('model', %s)", PLACES)
    enqueue = "SELECT * FROM morphreg.pool_enqueue('model', '5 min', priority => %s, weight => %s)"
    watch = "SELECT * FROM morphreg.watch(%s, %s, wait => '60s')"

    requests = {task: row(db, enqueue, *terms) for task, terms in TASKS.items()}
    queued = [task for task, request in requests.items() if request.status == "queued"]
    report(
        f"backfill takes all {PLACES} places; told at once to queue: {', '.join(queued)}",
        expected=queued == list(TASKS)[1:],
    )

    def finish(task: str) -> list[str]:
        """Gives the task's room back, and returns the tasks that the watcher then hears of."""
        arrays = [[requests[each].ticket for each in queued], ["queued"] * len(queued)]
        with connect() as watcher, ThreadPoolExecutor() as background:
            news = background.submit(lambda: watcher.execute(watch, arrays).fetchall())
            wait_for_waiters(1)
            value(db, "SELECT morphreg.pool_close(%s)", requests[task].ticket)
            changes = sorted(news.result(), key=lambda change: change.fence)
        started = [queued[change.n - 1] for change in changes if change.status == "held"]
        queued[:] = [each for each in queued if each not in started]
        return started

    started = finish("backfill")
    report(
        f"it finishes, and watch wakes for {' and '.join(started)}: "
        "chat came last, but has the highest priority",
        expected=started == ["chat", "report"],
    )
    value(db, "SELECT morphreg.pool_close(%s)", requests["chat"].ticket)
    ping = row(db, "SELECT * FROM morphreg.watch(%s)", [requests["ping"].ticket]).status
    report(
        f"chat frees 1 place; ping would fit, but stays {ping} behind digest, which needs 2",
        expected=ping == "queued",
    )
    started = finish("report")
    report(
        f"report frees 3 more, and {' and '.join(started)} start",
        expected=started == ["digest", "ping"],
    )
