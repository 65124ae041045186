"""An existing table becomes tamper-evident, and an edit behind its triggers is caught."""

from clients import Client, race, report, scene, value

CLERKS = 8
PAYMENTS = 10


def play(db: Client) -> None:
    scene(f"Tracked tables: {CLERKS} clerks write to a payments table with plain SQL")
    db.execute("CREATE TABLE payments (id serial PRIMARY KEY, tenant text, cents int, card text)")
    db.execute("INSERT INTO payments (tenant, cents, card) VALUES ('acme', 4200, '4111-1111')")
    baselines = value(db, "SELECT morphreg.chain_track('payments', 'tenant', omit => '{card}')")
    report(f"chain_track records the {baselines} row that is there", expected=baselines == 1)

    def pay(client: Client, number: int) -> None:
        insert = "INSERT INTO payments (tenant, cents, card) VALUES (%s, %s, '4111-1111')"
        tenants = ["acme", "globex"] if number % 2 else ["globex", "acme"]
        for cents in range(PAYMENTS):
            with client.transaction():
                for tenant in tenants:
                    client.execute(insert, [tenant, cents])

    race(CLERKS, pay)
    contents = value(db, "SELECT array_agg(content) FROM morphreg.tracked_records")
    report(
        f"they pay two tenants in opposite orders: {len(contents)} records, "
        "no deadlock, and no card number",
        expected=len(contents) == 1 + 2 * CLERKS * PAYMENTS and "4111-" not in "".join(contents),
    )
    check = "SELECT problem, key FROM morphreg.chain_check_table('payments')"
    report("the table agrees with its chains", expected=not db.execute(check).fetchall())

    with db.transaction():
        db.execute("SET LOCAL session_replication_role = replica")
        db.execute("UPDATE payments SET cents = 1 WHERE id = 1")
    problems = db.execute(check).fetchall()
    report(
        "a superuser silences the triggers and edits a payment: the check says "
        + ", ".join(f"row {found.key['id']} is {found.problem}" for found in problems),
        expected=problems == [("changed", {"id": 1})],
    )
