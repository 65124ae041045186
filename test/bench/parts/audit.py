"""Appends against the last release, tracked tables against a plain trigger, and proofs."""

import re
import statistics

from in_server import seconds
from report import heading, judged, row
from servers import cluster, connect, output

APPENDS = 50_000
ROWS = 100_000
AGENTS = 1000
CLIENTS = 8
PROOFS = 2000
SHORT_CHAIN, LONG_CHAIN = 50_000, 5_000_000
WHOLE = {"form": "{:,.0f}"}

APPEND = """SELECT count((r).seq)
            FROM (SELECT morphreg.chain_append('event', %s, repeat('x', 200)) r
                  FROM generate_series(1, %s)) AS appended"""
TABLES = """
    DROP SCHEMA IF EXISTS audit CASCADE;
    CREATE SCHEMA audit;
    CREATE TABLE audit.copied (
        id bigserial PRIMARY KEY, tenant int, cents bigint, note text, at timestamptz);
    CREATE TABLE audit.{tracked} (LIKE audit.copied INCLUDING ALL);
    CREATE TABLE audit.copies (
        id bigserial PRIMARY KEY, relation text, op text, role text, at timestamptz, row jsonb);
    CREATE FUNCTION audit.copy() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO audit.copies (relation, op, role, at, row)
        VALUES (TG_TABLE_NAME, TG_OP, current_user, clock_timestamp(), to_jsonb(NEW));
        RETURN NULL;
    END $$;
    CREATE TRIGGER copy AFTER INSERT ON audit.copied FOR EACH ROW EXECUTE FUNCTION audit.copy();
    SELECT morphreg.chain_track('audit.{tracked}', 'tenant')"""
INSERT = """INSERT INTO audit.{table} (tenant, cents, note, at)
            SELECT {tenant}, 4200, 'a payment for invoice 17', now()"""


def appends(_db, options):
    """In one statement, where nothing else hides what the tree costs."""
    if not options.other_install:
        return
    preload = {"shared_preload_libraries": "morphreg"}
    with (
        cluster(preload) as new_host,
        cluster(preload, options.other_install) as old_host,
        connect(new_host) as new,
        connect(old_host) as old,
    ):
        ratios = [
            seconds(new, APPEND, [str(n), APPENDS]) / seconds(old, APPEND, [str(n), APPENDS])
            for n in range(3 * options.rounds)
        ]
    yield f"time of appends ÷ {options.other_name}'s", statistics.median(ratios), {"at_most": 1.05}


def commit_rate(table, agents, options):
    script = f"\\set t random(1, {agents})\n" + INSERT.format(table=table, tenant=":t")
    report = output(
        *("pgbench", "--no-vacuum", "--protocol=prepared", "--file=-"),
        *(f"--client={CLIENTS}", f"--time={options.seconds}"),
        input=script,
    )
    return float(re.search(r"^tps = ([\d.]+)", report, re.MULTILINE)[1])


def single_inserts(db, options):
    for agents, target in ((AGENTS, 1), (1, 0)):
        tracked = f"single_{agents}"
        db.execute(TABLES.format(tracked=tracked))
        pairs = [
            (commit_rate(tracked, agents, options), commit_rate("copied", agents, options))
            for _ in range(options.rounds)
        ]
        label = f"tracked inserts a second, {CLIENTS} clients, {agents:,} agent(s)"
        yield label, statistics.median(ours for ours, _ in pairs), WHOLE
        ratio = statistics.median(ours / theirs for ours, theirs in pairs)
        yield "÷ a PL/pgSQL trigger's", ratio, {"at_least": target}


def bulk(db, options):
    fill = f"{INSERT} FROM generate_series(1, {ROWS}) AS i"
    ratios, rates = [], []
    for number in range(options.rounds):
        tracked = f"bulk_{number}"
        db.execute(TABLES.format(tracked=tracked))
        ours, theirs = (
            seconds(db, fill.format(table=table, tenant=f"mod(i, {AGENTS})"))
            for table in (tracked, "copied")
        )
        ratios.append(theirs / ours)
        check = "SELECT morphreg.chain_check_table(%s)"
        rates.append(ROWS / seconds(db, check, [f"audit.{tracked}"]))
    label = f"rate of {ROWS:,} tracked inserts in a statement ÷ a PL/pgSQL trigger's"
    yield label, statistics.median(ratios), {"at_least": 1}
    yield "rows checked a second", statistics.median(rates), {"at_least": 100_000, **WHOLE}


def proofs(db, options):
    """At sizes just under the head, so that no one shape of tree decides."""
    prove = f"""SELECT count(path) FROM generate_series(1, {PROOFS}) AS i, morphreg.chain_proof(
                    'event', %(agent)s, 1 + mod(i * 1000003::bigint, %(n)s - 64),
                    size => %(n)s - mod(i, 64))"""
    chains = [{"agent": f"proved {n}", "n": n} for n in (SHORT_CHAIN, LONG_CHAIN)]
    for chain in chains:
        db.execute(APPEND.replace("repeat('x', 200)", "'x'"), list(chain.values()))
    pairs = [
        [seconds(db, prove, chain) / PROOFS * 1000 for chain in chains]
        for _ in range(options.rounds)
    ]
    short, long = map(statistics.median, zip(*pairs, strict=True))
    yield f"ms for a proof among {LONG_CHAIN:,} records", long, {"at_most": 1}
    yield f"÷ among {SHORT_CHAIN:,}", long / short, {"at_most": 2}


def run(db, options):
    heading("Audit", "Result")
    for part in (appends, single_inserts, bulk, proofs):
        for label, figure, target in part(db, options):
            row(label, judged(figure, **target))
    db.execute("DROP SCHEMA audit CASCADE")
