"""Starts programs, and ends them with all that they have started."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

PATIENCE = 180
PR_SET_CHILD_SUBREAPER = 36
INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM)

# No other variable is passed on. One such as PATRONI_ETCD3_HOSTS could lead to a real cluster.
INHERITED = ("PATH", "HOME", "TMPDIR", "LC_ALL")


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise SystemExit(f"FAILED waiting for {what}")
        time.sleep(0.1)
    return result


def log_of(name):
    return Path(os.environ["MORPHREG_RESULTS"], f"{name}.log")


def start(name, *command):
    """It dies with us even if we are killed; scripts/sandbox then stops the servers."""
    with open(log_of(name), "a") as log:
        return psutil.Popen(
            ["setpriv", "--pdeathsig=KILL", *command],
            env={variable: os.environ[variable] for variable in INHERITED},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def freeze(process):
    def is_frozen():
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)

    with suppress(psutil.NoSuchProcess):
        process.suspend()
        wait_until(is_frozen, f"process {process.pid} to stand still")


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not any(each.is_running() for each in processes), "processes to end")


def kill_trees(*roots):
    for root in roots:
        freeze(root)
    kill([*(child for root in roots for child in root.children(recursive=True)), *roots])


def reap():
    while True:
        try:
            os.wait()
        except ChildProcessError:
            time.sleep(0.05)


def end_descendants():
    # A postmaster that is killed leaves its shared memory behind, so those are asked to quit.
    while descendants := psutil.Process().children(recursive=True):
        servers = []
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                if process.name() == "postgres":
                    process.resume()
                    process.send_signal(signal.SIGQUIT)
                    servers.append(process)
                else:
                    process.kill()
        kill(psutil.wait_procs(servers, timeout=10)[1])


@contextmanager
def supervised():
    """Patroni detaches its servers. This makes them our children, so that none can be missed."""
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), "prctl failed")
    threading.Thread(target=reap, daemon=True).start()
    for interrupt in INTERRUPTS:
        signal.signal(interrupt, lambda number, _: sys.exit(f"FAILED {signal.strsignal(number)}"))
    # A call that hangs is outside any wait_until.
    signal.alarm(5 * PATIENCE)
    try:
        yield
    finally:
        for interrupt in INTERRUPTS:
            signal.signal(interrupt, signal.SIG_IGN)
        end_descendants()
