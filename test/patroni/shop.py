"""Clients that place orders through the Python package, and a ledger of what they were told."""

import random
import threading
import time
from collections import Counter, defaultdict
from contextlib import contextmanager

import morphreg
import psycopg
from processes import PATIENCE, wait_until

CLIENTS = 8
SEATS = 6
TENANTS = [f"tenant{n}" for n in range(20)]
ORDERS_BETWEEN_EVENTS = 60

# Longer than the test waits for anything: no seat lapses, and one that is leaked is noticed.
LEASE = 10 * PATIENCE

OUTAGE = (psycopg.OperationalError, morphreg.Unavailable, morphreg.ReadOnly)

# Nothing but the idempotency key keeps an order from being placed twice.
SCHEMA = f"""
CREATE EXTENSION morphreg;
CREATE TABLE orders (id uuid DEFAULT gen_random_uuid(), tenant text, key text);
SELECT morphreg.pool_define('checkout', {SEATS});
"""


def place_order(db, tenant, key):
    def work(db):
        insert = "INSERT INTO orders (tenant, key) VALUES (%s, %s) RETURNING id::text"
        (order,) = db.execute(insert, [tenant, key]).fetchone()
        morphreg.append(db, "shop.orders", tenant, order)
        return order

    return morphreg.run_once(db, key, work, namespace=tenant, wait=1)


class Shop:
    def __init__(self, conninfo):
        self.conninfo = conninfo
        self.lock = threading.Lock()
        self.answers = defaultdict(set)
        self.counts = Counter()
        self.seated = self.most_seated = self.highest_fence = 0
        self.failures = []
        self.closing = threading.Event()
        self.threads = [threading.Thread(target=self.run, daemon=True) for _ in range(CLIENTS)]

    def client(self):
        return morphreg.Client(self.conninfo, durable=True, call_timeout=PATIENCE, patience=LEASE)

    def connect(self):
        return psycopg.connect(self.conninfo, autocommit=True)

    @contextmanager
    def seat(self, client):
        earlier_fence = self.highest_fence
        with client.hold("checkout", lease=LEASE, timeout=LEASE) as lease:
            with self.lock:
                self.seated += 1
                self.most_seated = max(self.most_seated, self.seated)
                self.highest_fence = max(self.highest_fence, lease.fence)
                self.counts["full pool"] += self.seated >= SEATS
                self.counts["fallen fence"] += lease.fence <= earlier_fence
            try:
                yield lease
            finally:
                with self.lock:
                    self.seated -= 1

    def note(self, key, result):
        with self.lock:
            self.answers[key].add(result.reply)
            self.counts["answer"] += 1
            self.counts["replay" if result.replayed else "order"] += 1

    def next_key(self):
        """Half are among the newest, for which clients race. The others may be of any age."""
        newest = self.counts["answer"] // (3 * len(TENANTS))
        return random.choice(TENANTS), f"order {random.choice((newest, random.randint(0, newest)))}"

    def serve(self, client, db, key):
        """Goes on until the connection fails, and returns the key to try again."""
        try:
            while not self.closing.is_set():
                with self.seat(client) as lease:
                    time.sleep(random.uniform(0, 0.05))
                    with db.transaction():
                        lease.guard(db)
                        result = place_order(db, *key)
                    self.note(key, result)
                key = self.next_key()
        except (*OUTAGE, morphreg.Busy):
            with self.lock:
                self.counts["retry"] += 1
        return key

    def run(self):
        key = self.next_key()
        try:
            with self.client() as client:
                while not self.closing.is_set():
                    try:
                        with self.connect() as db:
                            key = self.serve(client, db, key)
                    except psycopg.OperationalError:
                        time.sleep(0.2)
        except Exception as failure:  # noqa: BLE001 - the main thread raises it
            self.failures.append(failure)

    def check_clients(self):
        if self.most_seated > SEATS:
            raise SystemExit(f"FAILED {self.most_seated} were in the pool of {SEATS} at once")
        if self.failures:
            raise self.failures[0]

    def await_work(self):
        before = self.counts.copy()

        def has_worked():
            self.check_clients()
            with self.lock:
                since = self.counts - before
            return (
                since["order"] >= ORDERS_BETWEEN_EVENTS and since["replay"] and since["full pool"]
            )

        wait_until(has_worked, "new orders, replays and a full pool")

    def open(self):
        with self.connect() as db:
            db.execute(SCHEMA)
        for thread in self.threads:
            thread.start()

    def close(self):
        self.closing.set()
        wait_until(lambda: not any(each.is_alive() for each in self.threads), "the clients to end")
        self.check_clients()
