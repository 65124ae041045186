"""Memory, WAL and transaction ids for an entry, and the cost to other transactions."""

import in_server
import servers
from report import heading, judged, row


def run(db, options):
    heading("One entry", "Bytes of shared memory", "WAL bytes", "Transaction ids")
    for label, size, wal, xids in in_server.footprints(db):
        row(label, f"{size:,.0f}", f"{wal}", f"{xids}")
    without, loaded = map(servers.instructions_per_transaction, ("", "morphreg"))
    heading("A transaction of `SELECT 1`", "Not loaded", "Loaded", "% more")
    more = judged((loaded / without - 1) * 100, at_most=1)
    row("instructions", f"{without:,.0f}", f"{loaded:,.0f}", more)
