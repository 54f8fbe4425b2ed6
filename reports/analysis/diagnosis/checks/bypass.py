"""A replica serves requests that the proxy never sent it."""

from collections.abc import Iterator

from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import SCRAPE, CheckContext, CheckResult, Finding, NotChecked, RuledOut
from reports.charts.panels import Panel
from reports.words import count, number
from telemetry.records import LogRole
from telemetry.sql import LAST_SEEN_US, quote
from telemetry.store.db import SqlRow

CODES = (FindingCode.BYPASS,)


def check(context: CheckContext) -> Iterator[CheckResult]:
    if context.is_fpga:
        return
    sent = f"""(SELECT backend, epoch(sent_at) AS at_s, {LAST_SEEN_US} / 1e6 AS end_s
        FROM {context.scope.requests} WHERE backend IS NOT NULL
        UNION ALL SELECT subject, epoch(ts), epoch(ts) FROM {context.scope.table("events")}
        WHERE code = 'other_request')"""
    backends = {row["backend"] for row in context.db.rows(f"SELECT DISTINCT backend FROM {sent}")}
    counting = [
        row["replica"]
        for row in context.db.rows(
            f"SELECT DISTINCT replica FROM {context.readings} WHERE requests NOT NULL ORDER BY 1"
        )
    ]
    if not counting or not backends:
        yield NotChecked(
            FindingCode.BYPASS, f"both {SCRAPE} with a request counter, and nginx's access log with $upstream_addr"
        )
        return
    if not backends & set(counting) or (backends - set(counting) and set(counting) - backends):
        yield NotChecked(
            FindingCode.BYPASS,
            "--replica addresses written as in nginx's upstream block, so that the two can be matched",
        )
        return
    covered = context.db.one(f"SELECT min(at_s) AS first_s, max(at_s) AS last_s FROM {sent}")
    tallies = [_tally(context, sent, replica, covered) for replica in counting]
    over = [
        t
        for t in tallies
        if t["excess"] >= max(context.limits.bypass_requests, context.limits.bypass_share * t["served"])
    ]
    has_log = context.db.first(f"FROM imports WHERE {context.scope.runs} AND log_role = ?", LogRole.PROXY_ACCESS)
    if over and not has_log and len(over) == len(tallies):
        yield NotChecked(
            FindingCode.BYPASS,
            "nginx's access log: every replica served requests that were not ours, through it or not",
        )
        return
    for tally in over:
        replica, start_s, end_s = tally["replica"], tally["start_s"], tally["end_s"]
        yield Finding(
            code=FindingCode.BYPASS,
            start_s=start_s,
            end_s=end_s,
            subject=replica,
            stories=("balance",),
            rank=65,
            chart=Panel.LOAD,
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
            f"{context.where('samples', start_s, end_s)} AND replica = {quote(replica)}) AS served, "
            f"(SELECT count(*) {context.where('requests', start_s, end_s)} AND backend = {quote(replica)}) AS sent",
        )
    served, sent_total = (number(sum(tally[key] for tally in tallies)) for key in ("served", "sent"))
    yield RuledOut(
        FindingCode.BYPASS, f"the replicas counted {served} requests, and {sent_total} came through the proxy"
    )


def _tally(context: CheckContext, sent: str, replica: str, covered: SqlRow) -> SqlRow:
    """A request is sent before it is counted, so the running excess dips while some wait, and never overshoots."""
    return context.db.one(
        f"""WITH counted AS (SELECT at_s, requests AS served, 0 AS sent FROM {context.readings} WHERE replica = $1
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
