"""A tracked table: its records arrive at commit, in the order of the changes."""

from models.base import Model, call

TENANTS = ("a", "b", "-")


class Tracking(Model):
    """Each client has rows of its own, so no step waits and none fails."""

    isolation_levels = ("READ COMMITTED", "REPEATABLE READ")
    setup = """
        DROP TABLE IF EXISTS tracked;
        CREATE TABLE tracked (id text PRIMARY KEY, tenant text, n bigint);
        CREATE OR REPLACE FUNCTION morphreg.put(key text, who text, value bigint) RETURNS boolean
        LANGUAGE sql AS $$
            INSERT INTO tracked VALUES (key, who, value)
            ON CONFLICT (id) DO UPDATE SET tenant = who, n = value RETURNING true $$;
        CREATE OR REPLACE FUNCTION morphreg.remove(key text) RETURNS boolean
        LANGUAGE sql AS $$ DELETE FROM tracked WHERE id = key; SELECT true $$;
        CREATE OR REPLACE FUNCTION morphreg.history(who text) RETURNS SETOF text
        LANGUAGE sql AS $$
            SELECT concat_ws(' ', c ->> 'op', c -> 'key' ->> 'id', c -> 'row' ->> 'n')
            FROM morphreg.tracked_records, CAST(content AS jsonb) AS c
            WHERE agent_id = who ORDER BY seq $$;
        SELECT morphreg.chain_track('tracked', 'tenant')"""

    def __init__(self, rng):
        super().__init__(rng)
        self.records = []  # tenant, op, key and value
        self.snapshots = {}

    def moves(self, client):
        key = client.name + self.pick("1", "2")
        return [
            (3, call("put", key=key, who=self.pick(*TENANTS), value=self.rng.randrange(100))),
            (1, call("remove", key=key)),
        ]

    def readings(self):
        histories = [call("history", who=tenant) for tenant in TENANTS]
        return [*histories, call("chain_check_table", relation="tracked")]

    def transaction_began(self, client, isolation):
        if isolation != "READ COMMITTED":
            self.snapshots[client] = list(self.records)

    def transaction_ended(self, client, committed):
        self.snapshots.pop(client, None)

    def tenant_of(self, client, key):
        tenant = None
        for who, op, changed, *_ in self.records + client.pending():
            if changed == key:
                tenant = None if op == "delete" else who
        return tenant

    def record(self, client, *record):
        client.defer(commit=lambda: self.records.append(record), subject=record)

    def remove(self, client, key):
        if tenant := self.tenant_of(client, key):
            self.record(client, tenant, "delete", key)
        return True

    def put(self, client, key, who, value):
        stays = self.tenant_of(client, key) == who
        if not stays:
            self.remove(client, key)
        self.record(client, who, "update" if stays else "insert", key, str(value))
        return True

    def history(self, client, who):
        records = self.snapshots.get(client, self.records)
        return [" ".join(record[1:]) for record in records if record[0] == who]

    def chain_check_table(self, client, relation):
        return []
