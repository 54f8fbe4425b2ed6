"""A replica serves requests that the proxy never sent it."""

from collections.abc import Iterator

from reports.postmortem.case import SCRAPE, Case, Finding, NotChecked, RuledOut, Verdict
from reports.words import count, number
from telemetry.figures.scope import LAST_SEEN_US
from telemetry.store.db import Row, quote

CODES = ("bypass",)


def check(case: Case) -> Iterator[Verdict]:
    if case.is_fpga:
        return
    sent = f"""(SELECT backend, epoch(sent_at) AS at_s, {LAST_SEEN_US} / 1e6 AS end_s
        FROM {case.scope.requests} WHERE backend IS NOT NULL
        UNION ALL SELECT subject, epoch(ts), epoch(ts) FROM {case.scope.table("events")}
        WHERE code = 'other_request')"""
    backends = {row["backend"] for row in case.db.rows(f"SELECT DISTINCT backend FROM {sent}")}
    counting = [
        row["replica"]
        for row in case.db.rows(f"SELECT DISTINCT replica FROM {case.readings} WHERE requests NOT NULL ORDER BY 1")
    ]
    if not counting or not backends:
        yield NotChecked("bypass", f"both {SCRAPE} with a request counter, and nginx's access log with $upstream_addr")
        return
    if not backends & set(counting) or (backends - set(counting) and set(counting) - backends):
        yield NotChecked(
            "bypass", "--replica addresses written as in nginx's upstream block, so that the two can be matched"
        )
        return
    covered = case.db.one(f"SELECT min(at_s) AS first_s, max(at_s) AS last_s FROM {sent}")
    tallies = [_tally(case, sent, replica, covered) for replica in counting]
    over = [
        t for t in tallies if t["excess"] >= max(case.limits.bypass_requests, case.limits.bypass_share * t["served"])
    ]
    has_log = case.db.first(f"FROM imports WHERE {case.scope.runs} AND format = 'nginx access log'")
    if over and not has_log and len(over) == len(tallies):
        yield NotChecked(
            "bypass", "nginx's access log: every replica served requests that were not ours, through it or not"
        )
        return
    for tally in over:
        replica, start_s, end_s = tally["replica"], tally["start_s"], tally["end_s"]
        yield Finding(
            code="bypass",
            start_s=start_s,
            end_s=end_s,
            subject=replica,
            stories=("balance",),
            rank=65,
            chart="load",
            title=f"{replica} served {count(tally['excess'], 'request')} that did not come through the proxy",
            observed=(
                f"Its own counter rose by {number(tally['served'])}, "
                f"while {'nginx' if has_log else 'we'} sent it {number(tally['sent'])}."
            ),
            inferred="A client has this machine's address. The proxy cannot see that load, so it cannot balance it.",
            remedy=(
                "Point that client at the proxy. Keep the machines' own addresses for health and metrics, "
                "and firewall them."
            ),
            evidence={key: tally[key] for key in ("served", "sent", "excess")},
            query=f"SELECT (SELECT max(requests_total) - min(requests_total) "
            f"{case.where('samples', start_s, end_s)} AND replica = {quote(replica)}) AS served, "
            f"(SELECT count(*) {case.where('requests', start_s, end_s)} AND backend = {quote(replica)}) AS sent",
        )
    served, sent_total = (number(sum(tally[key] for tally in tallies)) for key in ("served", "sent"))
    yield RuledOut("bypass", f"the replicas counted {served} requests, and {sent_total} came through the proxy")


def _tally(case: Case, sent: str, replica: str, covered: Row) -> Row:
    """A request is sent before it is counted, so the running excess dips while some wait, and never overshoots."""
    return case.db.one(
        f"""WITH counted AS (SELECT at_s, requests AS served, 0 AS sent FROM {case.readings} WHERE replica = $1
                AND requests NOT NULL AND at_s - span_s >= $2 AND at_s <= $3 + 1),
            moves AS (FROM counted UNION ALL SELECT at_s, 0, 1 FROM {sent}
                WHERE backend = $1
                AND end_s >= (SELECT min(at_s) - 1 FROM counted) AND at_s <= (SELECT max(at_s) FROM counted)),
            running AS (SELECT *, sum(served - sent) OVER (ORDER BY at_s) AS excess FROM moves),
            top AS (SELECT greatest(0, max(excess)) AS most FROM running)
            SELECT $1 AS replica, coalesce(sum(served), 0) AS served, coalesce(sum(sent), 0) AS sent,
                coalesce(sum(served - sent), 0) AS excess, min(at_s) FILTER (excess > 1 + most / 50) - 1 AS start_s,
                min(at_s) FILTER (excess >= most - 1 - most / 50) AS end_s FROM running, top""",
        replica,
        covered["first_s"],
        covered["last_s"],
    )
