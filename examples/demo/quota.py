"""The demo's scene for rate limits."""

from clients import Client, race, report, row, scene, value

CLIENTS = 8
TOKENS = 10_000
ESTIMATE, USED = 1_000, 400


def quota(db: Client) -> None:
    tries = 3
    scene(f"Rate limits: {CLIENTS} workers share {TOKENS:,} tokens a day, at {ESTIMATE:,} a call")
    take = "SELECT * FROM morphreg.rate_take('tokens', %s, '1 day', cost => %s)"
    settle = "SELECT morphreg.rate_adjust('tokens', %s, '1 day', cost => %s)"

    def ask(client: Client, _number: int) -> int:
        return sum(row(client, take, TOKENS, ESTIMATE).allowed for _ in range(tries))

    calls = sum(race(CLIENTS, ask))
    report(f"{calls} of {CLIENTS * tries} calls are allowed", expected=calls == TOKENS // ESTIMATE)
    late = row(db, take, TOKENS, ESTIMATE)
    report(
        f"the next is told to come back in {late.delay / 3600:.1f} hours",
        expected=not late.allowed and round(late.delay / 3600) == round(24 * ESTIMATE / TOKENS),
    )

    left = max(race(calls, lambda client, _: value(client, settle, TOKENS, USED - ESTIMATE)))
    report(
        f"each call used only {USED}, and settling brings the bucket back to {left:,}",
        expected=round(left, -2) == TOKENS - calls * USED,
    )
    with db.transaction(force_rollback=True):
        row(db, take, TOKENS, ESTIMATE)
    after = row(db, take, TOKENS, 0).remaining
    report(
        f"a call whose transaction rolls back still counts: {after:,} are left",
        expected=round(left - after, -2) == ESTIMATE,
    )
