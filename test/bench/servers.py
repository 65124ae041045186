"""The benchmark's own PostgreSQL and Redis, on private sockets."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg

SETTINGS = """
shared_preload_libraries = 'morphreg'
listen_addresses = ''
shared_buffers = 1GB
max_wal_size = 8GB
checkpoint_timeout = 1h
autovacuum = off  # the benchmark vacuums between runs, so that no run pays for another
jit = off
morphreg.rate_memory = 192MB  # for a million buckets
"""

CEILING_SYMBOLS = {
    "ring_admit": "true",
    "instance_acquire": "instance_acquire",
    "instance_release": "instance_release",
    "pool_open": "pool_open",
    "pool_close": "true",
    "idem_begin": "idem_begin",
    "idem_complete": "true",
    "rate_take": "rate_take",
}


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if done.returncode != 0:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def initdb(directory):
    output("initdb", "--username=postgres", "--encoding=UTF8", "--no-locale", "-N", directory)


def create_ceiling(db, library):
    db.execute("CREATE SCHEMA ceiling")
    for name, symbol in CEILING_SYMBOLS.items():
        arguments, result, rows = db.execute(
            "SELECT pg_get_function_arguments(oid), pg_get_function_result(oid),"
            " CASE WHEN proretset THEN 'ROWS 1' ELSE '' END"
            " FROM pg_proc WHERE oid = %s::regproc",
            [f"morphreg.{name}"],
        ).fetchone()
        db.execute(
            f"CREATE FUNCTION ceiling.{name}({arguments}) RETURNS {result} {rows}"
            f" AS '{library}', 'ceiling_{symbol}' LANGUAGE c"
        )
    db.execute("CREATE TABLE ceiling.chain_records (LIKE morphreg.chain_records INCLUDING ALL)")


@contextmanager
def cluster(settings=None, install=None, wrapper=()):
    """Yields the socket directory of a new cluster that has the extension.

    It runs the installation's server, by default the one under test, through the wrapper."""
    programs = Path(install or os.environ["MORPHREG_INSTALL"], "bin")
    with tempfile.TemporaryDirectory() as home:
        data, log = Path(home, "data"), Path(home, "log")
        initdb(data)
        with open(data / "postgresql.conf", "a") as conf:
            conf.write(f"{SETTINGS}unix_socket_directories = '{home}'\n")
            conf.writelines(f"{name} = '{value}'\n" for name, value in (settings or {}).items())
        command = [*wrapper, programs / "postgres", "-D", data]
        with (
            open(log, "w") as messages,
            subprocess.Popen(command, cwd=home, stderr=messages) as server,
        ):
            try:
                while "ready to accept" not in log.read_text():
                    if server.poll() is not None:
                        raise SystemExit(f"postgres did not start:\n{log.read_text()[-2000:]}")
                    time.sleep(0.05)
                with connect(home) as db:
                    db.execute("CREATE EXTENSION morphreg")
                yield home
            finally:
                server.send_signal(signal.SIGQUIT)


def connect(host):
    return psycopg.connect(
        host=host, user="postgres", dbname="postgres", autocommit=True, prepare_threshold=None
    )


def create_recipes(db):
    db.execute(Path(__file__).with_name("recipes.sql").read_text())


@contextmanager
def postgres(tools):
    """Yields a connection to a new cluster that has every contender installed."""
    libraries = {"shared_preload_libraries": f"morphreg, {tools}/ceiling.so"}
    with cluster(libraries) as host, connect(host) as db:
        os.environ.update(PGHOST=host, PGUSER="postgres", PGDATABASE="postgres")
        create_recipes(db)
        create_ceiling(db, tools / "ceiling.so")
        yield db


@contextmanager
def redis():
    """Yields the socket of a Redis that, like shared memory, writes nothing to disk."""
    with tempfile.TemporaryDirectory() as home:
        socket = Path(home, "redis.sock")
        command = ["redis-server", "--port", "0", "--unixsocket", socket, "--save", ""]
        with subprocess.Popen(command, cwd=home, stdout=subprocess.DEVNULL) as server:
            try:
                while not socket.exists():
                    if server.poll() is not None:
                        raise SystemExit("redis-server did not start")
                    time.sleep(0.01)
                yield socket
            finally:
                server.terminate()


def instructions_in(profile):
    return int(re.search(r"^(?:summary|totals): (\d+)", profile.read_text(), re.MULTILINE)[1])


def instructions(data, preload, transactions):
    """Counts a stand-alone backend's instructions for so many trivial transactions."""
    profile = Path(data).with_name("callgrind.out")
    output(
        *("valgrind", "--tool=callgrind", f"--callgrind-out-file={profile}"),
        *(shutil.which("postgres"), "--single", "-D", data),
        *("-c", f"shared_preload_libraries={preload}", "postgres"),
        input="SELECT 1\n" * transactions,
    )
    return instructions_in(profile)


def instructions_per_transaction(preload):
    with tempfile.TemporaryDirectory() as home:
        data = Path(home, "data")
        initdb(data)
        return (instructions(data, preload, 6000) - instructions(data, preload, 1000)) / 5000
