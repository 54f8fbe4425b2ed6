"""Latency rises because requests queue."""

from collections.abc import Iterator

from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import CheckContext, CheckResult, Finding, NotChecked, RuledOut, overlaps
from reports.charts.panels import Panel
from reports.words import clock, count, ms, number, percent, span
from telemetry.figures.fpga_server import fpga_seconds
from telemetry.sql import WAITED_MS, percentile, second_of
from telemetry.store.db import SqlRow

CODES = (FindingCode.SATURATION,)
_FEWEST_REQUESTS, _NOTICED_MS = 30, 20
_BUSY, _NEARLY_BUSY = 0.8, 0.7


def check(context: CheckContext) -> Iterator[CheckResult]:
    usual_ms, found = _usual_ms(context), list[Finding]()
    for start_s, end_s, seen, table in (*_slow_requests(context, usual_ms), *_queued(context), *_busy_board(context)):
        if end_s - start_s >= context.limits.sustained_s and not overlaps(start_s, end_s, found):
            found.append(_finding(context, start_s, end_s, seen, table))
    yield from found
    lasting = span(context.limits.sustained_s)
    if context.figures.totals.latency_ms.count >= _FEWEST_REQUESTS:
        yield RuledOut(
            FindingCode.SATURATION,
            (
                f"waits never stayed at {number(context.limits.slow_factor)} times the usual {ms(usual_ms)} for "
                f"{lasting} under load"
            ),
        )
    elif context.replicas or context.has("fpga_samples"):
        yield RuledOut(FindingCode.SATURATION, f"the server's own gauges never showed a backlog for {lasting}")
    else:
        yield NotChecked(
            FindingCode.SATURATION,
            f"at least {_FEWEST_REQUESTS} requests with their latency, or the server's own gauges",
        )


def _usual_ms(context: CheckContext) -> float:
    """By time, not by request: an overload brings most of the requests."""
    usual = context.db.value(
        f"""SELECT least({percentile("typical", 50)}, {percentile("typical", 10)} FILTER (n >= 20)) FROM (
            SELECT {percentile(WAITED_MS, 50)} AS typical, count(*) AS n FROM {context.scope.requests}
            WHERE outcome = 'ok' GROUP BY {second_of("sent_at")} // 5)"""
    )
    return float(usual or 0)


def _slow_requests(context: CheckContext, usual_ms: float) -> Iterator[tuple[float, float, str, str]]:
    slow = f"{WAITED_MS} > {context.limits.slow_factor * usual_ms + _NOTICED_MS}"
    counted = "outcome IN ('ok', 'timeout')"
    # A slow second stands until the next with a request, or until its own waits are over.
    seconds = f"""SELECT 0 AS subject, unnest(range(second, greatest(second + 1, least(next, second + wait_s)))) AS at_s
        FROM (SELECT {second_of("sent_at")} AS second, lead(second) OVER (ORDER BY second) AS next,
                count_if({slow}) * 2 > count(*) AS is_slow, least(max({WAITED_MS}) // 1000, 3600)::BIGINT AS wait_s
              FROM {context.scope.requests} WHERE {counted} GROUP BY second) WHERE is_slow"""
    for stretch in context.stretches(seconds, 5):
        start_s, end_s = stretch["start_s"], stretch["end_s"] + 1
        if end_s - start_s < context.limits.sustained_s:
            continue
        during = context.db.one(
            f"""SELECT count(*) AS n, count_if({slow} AND outcome = 'ok') AS slow,
                {percentile(WAITED_MS, 50)} AS wait_ms, count(ttft_ms) AS first_tokens
                FROM {context.during(start_s, end_s).requests} WHERE {counted}"""
        )
        waiting = during["n"] / (end_s - start_s) * during["wait_ms"] / 1000  # Little's law: one alone is no queue
        if during["n"] >= _FEWEST_REQUESTS and during["slow"] >= 0.6 * during["n"] and waiting >= 2:
            if _spared_others(context, start_s, end_s, slow):
                continue
            seen = (
                f"The median wait for an answer rose from {ms(usual_ms)} to {ms(during['wait_ms'])}, "
                f"over {count(during['n'], 'request')}."
            )
            if not during["first_tokens"] and not context.is_fpga:
                seen += (
                    " These are whole replies, with no time for the first token, so longer ones would look the same."
                )
            yield start_s, end_s, seen, "requests"


def _spared_others(context: CheckContext, start_s: float, end_s: float, slow: str) -> bool:
    """A queue slows everybody. If only a few visitors were slow, their own requests were the longer ones."""
    visitors = context.db.one(
        f"""SELECT count(*) AS n, count(*) FILTER (slow_share > 0.5) AS slow FROM (
            SELECT avg(({slow})::INT) AS slow_share FROM {context.during(start_s, end_s).requests}
            WHERE outcome = 'ok' AND visitor NOT NULL GROUP BY visitor)"""
    )
    return bool(visitors["n"] and visitors["slow"] < 0.4 * visitors["n"])


def _queued(context: CheckContext) -> Iterator[tuple[float, float, str, str]]:
    seconds = (
        f"SELECT 0 AS subject, floor(at_s) AS at_s, sum(waiting) AS waiting FROM {context.readings} "
        f"GROUP BY ALL HAVING sum(waiting) >= 2"
    )
    for stretch in context.stretches(seconds, 2, "max(waiting) AS most"):
        yield (
            stretch["start_s"],
            stretch["end_s"] + 1,
            f"Up to {number(stretch['most'])} requests waited in the replicas' queues.",
            "samples",
        )


def _busy_board(context: CheckContext) -> Iterator[tuple[float, float, str, str]]:
    """The FPGA server's `queue_depth` stays at 0 long after it is full, so the sign is a board that is never idle."""
    seconds = f"""SELECT 0 AS subject, epoch(ts) AS at_s, * FROM {fpga_seconds(context.scope)}
        WHERE busy_share >= {_NEARLY_BUSY}"""
    for stretch in context.stretches(seconds, 2.5, "avg(busy_share) AS busy", "max(active_users) AS typists"):
        if stretch["busy"] >= _BUSY:
            start_s, end_s = stretch["start_s"] - 1, stretch["end_s"]
            seen = f"The board was busy {percent(stretch['busy'])} of the time"
            seen += f", with up to {count(stretch['typists'], 'visitor')} typing." if stretch["typists"] else "."
            rollups = (
                f"SELECT min(lat_p50) AS best, max(lat_p50) FILTER (epoch(ts) BETWEEN {start_s} "
                f"AND {end_s} + window_s) AS worst"
            )
            if (medians := context.db.one(f"{rollups} FROM {context.scope.table('fpga_rollups')}"))["worst"]:
                seen += (
                    f" Its own rollups put the median latency at {ms(medians['worst'])}, "
                    f"against {ms(medians['best'])} at best."
                )
            yield start_s, end_s, seen, "fpga_samples"


def _who(context: CheckContext, start_s: float, end_s: float) -> SqlRow | None:
    burst = context.figures.peaks.heaviest_burst
    return context.db.first(
        f"""SELECT visitor, count(*) / sum(count(*)) OVER () AS share, count(*) OVER () AS visitors,
            coalesce(sum(count(*) FILTER (visitor = ?)) OVER () / sum(count(*)) OVER (), 0) AS burst_share
            FROM {context.during(start_s, end_s).requests} WHERE visitor NOT NULL GROUP BY visitor
                ORDER BY share DESC, visitor LIMIT 1""",
        burst.visitor if burst else None,
    )


def _finding(context: CheckContext, start_s: float, end_s: float, seen: str, table: str) -> Finding:
    who, burst = _who(context, start_s, end_s), context.figures.peaks.heaviest_burst
    culprit = who["visitor"] if who and who["share"] >= 0.5 else None
    inferred = "Requests came faster than they were served, and queued."
    remedy = (
        "Find the safe level with 'tidegauge ceiling', and cap the load there (--max-clients, "
        "or limit_conn) or add a copy."
    )
    if who:
        seen += (
            f" The load came from {count(who['visitors'], 'visitor')}; the busiest, {who['visitor']}, "
            f"sent {percent(who['share'])}."
        )
        remedy = f"Limit the rate of {culprit}, or move its work to a quiet hour." if culprit else remedy
    burst_to_blame = bool(who and who["burst_share"] >= 0.25) if burst else None
    if burst and not burst_to_blame:
        inferred += f" The heaviest burst ({burst.visitor}, from {clock(burst.start)}) was not the cause."
    columns = {
        "requests": (
            f"date_trunc('second', sent_at) AS second, count(*) AS sent, median({WAITED_MS}) AS wait_ms, "
            f"mode(visitor) AS busiest"
        ),
        "samples": "ts, replica, running, waiting",
        "fpga_samples": "ts, busy_share, slot_fill_share, active_users",
    }[table]
    return Finding(
        code=FindingCode.SATURATION,
        start_s=start_s,
        end_s=end_s,
        subject=culprit,
        stories=("load", "balance", "service"),
        rank=60,
        title=f"the server was overloaded for {span(end_s - start_s)}",
        observed=seen,
        inferred=inferred,
        remedy=remedy,
        evidence={"load_from": who, "heaviest_burst_was_the_cause": burst_to_blame},
        chart=Panel.LATENCY if table == "requests" else Panel.LOAD,
        query=(
            f"SELECT {columns} {context.where(table, start_s, end_s, 10)}{' GROUP BY 1' * (table == 'requests')} "
            f"ORDER BY 1"
        ),
    )
