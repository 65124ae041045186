"""A connection that can leave a statement running, so that one thread can drive several."""

import json
import os
import select
import socket
import time
from contextlib import suppress

from expect import Chosen, Json, Mismatch
from psycopg import OperationalError, pq

# Seconds after which silence counts as a hang.
PATIENCE = 60
CONNECTION_LOST = "08006"

BOOL, INT8, INT4, FLOAT8, JSONB = 16, 20, 23, 701, 3802
DECODERS = {BOOL: "t".__eq__, INT8: int, INT4: int, FLOAT8: float, JSONB: Json}


def literal(value):
    """Arguments are written out, so that a printed step can be pasted into psql."""
    if isinstance(value, Chosen):
        value = value.value
    if value is None:
        return "NULL"
    if isinstance(value, (bool, int)):
        return str(value).lower()
    if isinstance(value, list):
        return f"ARRAY[{', '.join(map(literal, value))}]::text[]"
    text = json.dumps(value) if isinstance(value, dict) else value
    return "'" + text.replace("'", "''") + "'"


def invocation(function, arguments):
    listed = ", ".join(f"{name} => {literal(value)}" for name, value in arguments.items())
    return f"SELECT * FROM morphreg.{function}({listed})"


def decode(result):
    """A list of rows; a row of one column is just its value."""
    columns = [
        (result.fname(i).decode(), DECODERS.get(result.ftype(i), str))
        for i in range(result.nfields)
    ]
    rows = []
    for number in range(result.ntuples):
        row = {}
        for i, (name, decoder) in enumerate(columns):
            raw = result.get_value(number, i)
            row[name] = None if raw is None else decoder(raw.decode())
        rows.append(row if len(row) > 1 else row.popitem()[1])
    return rows


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    pause = 0.0001
    while not condition():
        if time.monotonic() > deadline:
            raise Mismatch(f"waited {PATIENCE} s for {what}")
        time.sleep(pause)
        pause = min(pause * 2, 0.02)


class Failed(Mismatch):
    """A statement raised an error, or the connection broke."""

    def __init__(self, sqlstate, message):
        super().__init__(f"{sqlstate} {message}")
        self.sqlstate = sqlstate


class Wire:
    """Connects where the PG* environment variables lead, unless conninfo says otherwise."""

    def __init__(self, conninfo=""):
        self.link = pq.PGconn.connect(conninfo.encode())
        if self.link.status != pq.ConnStatus.OK:
            raise Failed(CONNECTION_LOST, pq.error_message(self.link))
        self.pid = self.link.backend_pid
        self.sql = None

    def send(self, sql):
        self.sql = sql
        try:
            self.link.send_query(sql.encode())
        except OperationalError as error:
            raise Failed(CONNECTION_LOST, f"{error}\n  in {sql}") from error

    def has_answered(self):
        self.link.consume_input()
        return not self.link.is_busy()

    def next_result(self):
        while self.link.is_busy():
            if not select.select([self.link.socket], [], [], PATIENCE)[0]:
                raise Mismatch(f"no answer in {PATIENCE} s to {self.sql}")
            self.link.consume_input()
        return self.link.get_result()

    def receive(self):
        """The rows of the last statement sent."""
        rows = failure = None
        try:
            while result := self.next_result():
                if result.status != pq.ExecStatus.FATAL_ERROR:
                    rows = decode(result)
                elif not failure:
                    sqlstate = result.error_field(pq.DiagnosticField.SQLSTATE)
                    failure = (
                        sqlstate.decode() if sqlstate else CONNECTION_LOST,
                        pq.error_message(result),
                    )
        except OperationalError as error:
            failure = failure or (CONNECTION_LOST, error)
        if failure:
            raise Failed(failure[0], f"{failure[1]}\n  in {self.sql}")
        return rows

    def run(self, sql):
        self.send(sql)
        return self.receive()

    def one(self, sql):
        (row,) = self.run(sql)
        return row

    def close(self):
        self.link.finish()

    def hang_up(self):
        """Drop the connection, and return when its backend has finished cleaning up."""
        with socket.socket(fileno=os.dup(self.link.socket)) as peer:
            peer.settimeout(PATIENCE)
            peer.shutdown(socket.SHUT_WR)
            # A backend leaves its end open until the process is gone. If it had a query
            # yet to read, that closing is a reset.
            with suppress(ConnectionResetError):
                while peer.recv(4096):
                    pass
        self.close()
