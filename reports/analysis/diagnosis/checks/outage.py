"""Nothing is served: as errors, as hung streams, or as silence behind a live socket."""

from collections.abc import Iterator
from typing import Any

from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import (
    CheckContext,
    CheckResult,
    Finding,
    NotChecked,
    RuledOut,
    joined,
    overlaps,
)
from reports.charts.panels import Panel
from reports.words import count, listed, number, span
from telemetry.figures.fpga_server import fpga_seconds
from telemetry.figures.outages import FEWEST_FAILURES, outages
from telemetry.sql import FAILED, second_of

CODES = (FindingCode.OUTAGE,)
_SILENT_BOARD = "Alert when jobs start and none is answered: the socket and its stats stay up, so a ping shows nothing."
_IDLE_S = 600  # with no job for longer, nobody knows whether the board stayed dead


def check(context: CheckContext) -> Iterator[CheckResult]:
    found = list(_from_requests(context))
    for source in (_from_fpga_counters, _from_fpga_silence, _from_health, _from_error_log):
        for finding in source(context):
            middle_served = context.served(finding.start_s + 1, finding.end_s - 1)["ok"]
            if (
                finding.duration_s >= context.limits.outage_s
                and not middle_served
                and not overlaps(finding.start_s, finding.end_s, found)
            ):
                found.append(finding)
    yield from found
    if requests := context.figures.totals.requests:
        yield RuledOut(
            FindingCode.OUTAGE,
            f"of {count(requests, 'request')}, {number(context.figures.totals.failed)} failed, "
            "and service never stopped",
        )
    elif context.has("fpga_samples", "inferences_total > 0"):
        yield RuledOut(FindingCode.OUTAGE, "whenever the server started jobs, it answered them")
    elif context.has("samples", "healthy"):
        yield NotChecked(
            FindingCode.OUTAGE, "requests: /health always passed somewhere, but it passes on a hung engine too"
        )
    else:
        yield NotChecked(
            FindingCode.OUTAGE, "requests (a run, a recording or an access log), or the FPGA server's per-second log"
        )


def _finding(context: CheckContext, start_s: float, end_s: float, stopped: bool = False, **fields: Any) -> Finding:
    """`stopped` means that the server's own process was gone."""
    remedy = "Restart replicas one at a time, waiting for /health, and plan for a gap as long as one copy's start."
    if context.is_fpga:
        remedy = "Have a supervisor restart the chat server, and alert on its port." if stopped else _SILENT_BOARD
    title = f"nothing was served for {span(end_s - start_s)}"
    return Finding(
        code=FindingCode.OUTAGE,
        start_s=start_s,
        end_s=end_s,
        title=title,
        remedy=remedy,
        stories=("service",),
        rank=90,
        **fields,
    )


def _from_requests(context: CheckContext) -> Iterator[Finding]:
    for outage in outages(context.db, context.scope, context.limits.outage_s, context.limits.hung_s):
        during = context.during(outage.start_s - 0.001, outage.end_s).requests
        kinds = context.db.rows(
            f"""SELECT if(http_status >= 400, 'HTTP ' || http_status, outcome) AS kind, count(*) AS n FROM {during}
                WHERE {FAILED} GROUP BY ALL ORDER BY n DESC, kind"""
        )
        observed = f"{count(outage.denied, 'request')} hung without an answer."
        if kinds:
            how = (
                listed([f"{number(kind['n'])} with {kind['kind']}" for kind in kinds[:3]])
                if kinds[1:]
                else f"all with {kinds[0]['kind']}"
            )
            observed = f"{count(sum(kind['n'] for kind in kinds), 'request')} failed, {how}."
        if outage.stray_successes:
            observed += f" Only {number(outage.stray_successes)} got through."
        if outage.latest_end_s is None:
            observed += " Service had not returned by the end of this span."
        commonest = kinds[0]["kind"] if kinds else "timeout"
        inferred = {
            "HTTP 502": "The proxy was up, and had no replica that it could use.",
            "timeout": "The server took requests and did not answer: it was hung, not down.",
            "empty": "The server was up, and the board behind it was not." if context.is_fpga else None,
            "connect_error": "Nothing was listening: the server itself was down.",
        }.get(commonest)
        yield _finding(
            context,
            outage.start_s,
            outage.end_s,
            observed=observed,
            inferred=inferred,
            stopped=commonest == "connect_error",
            chart=Panel.OUTCOMES,
            evidence={
                "denied": outage.denied,
                "failures": {k["kind"]: k["n"] for k in kinds},
                "stray_successes": outage.stray_successes,
            },
            query=(
                f"SELECT sent_at, outcome, http_status, latency_ms, error "
                f"{context.where('requests', outage.start_s, outage.end_s)} ORDER BY sent_at"
            ),
        )


def _from_fpga_counters(context: CheckContext) -> Iterator[Finding]:
    """An outage looks idle in that log. Its sign is jobs starting while the count of answers stands still."""
    silent = f"""SELECT *, epoch(ts) AS at_s,
            count_if(restarted OR coalesce(answered, tokens) > 0) OVER (ORDER BY ts) AS subject
        FROM {fpga_seconds(context.scope)}
        QUALIFY inferences > 0 AND NOT restarted AND coalesce(answered, tokens) = 0"""
    stretches = context.stretches(silent, _IDLE_S, "sum(inferences) AS jobs", "arg_min(span_s, at_s) AS first_span_s")
    lasting = [stretch for stretch in stretches if stretch["n"] >= 3]
    for stretch in joined(lasting, lambda last, after: after["start_s"] - last["end_s"] <= 5, "jobs"):
        if stretch["jobs"] >= FEWEST_FAILURES:
            start_s, end_s = stretch["start_s"] - stretch["first_span_s"], stretch["end_s"]
            yield _finding(
                context,
                start_s,
                end_s,
                chart=Panel.OUTCOMES,
                evidence={"unanswered_jobs": stretch["jobs"]},
                observed=(
                    f"The server started {count(stretch['jobs'], 'job')} and answered none, "
                    f"while its sockets stayed open."
                ),
                inferred="The board was unreachable. Visitors got silence or empty replies, and no error.",
                query=(
                    f"SELECT ts, inferences_total, answered_total, tokens_total, "
                    f"busy_share {context.where('fpga_samples', start_s, end_s)} ORDER BY ts"
                ),
            )


def _from_fpga_silence(context: CheckContext) -> Iterator[Finding]:
    gaps = f"FROM {fpga_seconds(context.scope)} WHERE restarted AND source = 'log' AND span_s > 5"
    for gap in context.db.rows(f"SELECT epoch(ts) AS end_s, end_s - span_s AS start_s {gaps} ORDER BY ts"):
        start_s, end_s = gap["start_s"], gap["end_s"]
        yield _finding(
            context,
            start_s,
            end_s,
            chart=Panel.OUTCOMES,
            evidence={"log_gap_s": round(end_s - start_s, 1)},
            observed="The server's log has no line for that time, and its counters then start from zero.",
            inferred="The chat server was not running.",
            stopped=True,
            query=f"SELECT ts, inferences_total, connections "
            f"{context.where('fpga_samples', start_s, end_s)} ORDER BY ts",
        )


def _from_health(context: CheckContext) -> Iterator[Finding]:
    # Only replicas that answered at some time: a mistyped URL is no outage.
    samples = context.scope.table("samples")
    down = f"""SELECT 0 AS subject, {second_of("ts")} AS at_s FROM {samples}
        WHERE replica IN (SELECT replica FROM {samples} WHERE healthy) GROUP BY at_s
        HAVING NOT bool_or(healthy)
            AND count(DISTINCT replica) = (SELECT count(DISTINCT replica) FROM {samples} WHERE healthy)"""
    for stretch in context.stretches(down, 3):
        start_s, end_s = stretch["start_s"], stretch["end_s"] + 1
        yield _finding(
            context,
            start_s,
            end_s,
            chart=Panel.LOAD,
            evidence={"failed_health_rounds": stretch["n"]},
            observed="Every watched replica failed its health check.",
            inferred="Any request then would have failed.",
            query=f"SELECT ts, replica, healthy, error {context.where('samples', start_s, end_s)} ORDER BY ts, replica",
        )


def _from_error_log(context: CheckContext) -> Iterator[Finding]:
    refusals = (
        f"SELECT 0 AS subject, epoch(ts) AS at_s FROM {context.scope.table('events')} WHERE code = 'no_live_upstreams'"
    )
    for stretch in context.stretches(refusals, 30) if not context.figures.totals.requests else ():
        if stretch["n"] >= FEWEST_FAILURES:
            start_s, end_s = stretch["start_s"], stretch["end_s"] + 1
            yield _finding(
                context,
                start_s,
                end_s,
                chart=Panel.OUTCOMES,
                evidence={"denied": stretch["n"]},
                observed=f"nginx refused {count(stretch['n'], 'request')} with 'no live upstreams'.",
                inferred="Without the access log, requests that got through meanwhile cannot be seen.",
                query=f"SELECT ts, subject, text {context.where('events', start_s, end_s)} ORDER BY ts",
            )
