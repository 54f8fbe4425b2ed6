"""Nothing is served: as errors, as hung streams, or as silence behind a live socket."""

from collections.abc import Iterator
from typing import Any

from reports.postmortem.case import Case, Finding, NotChecked, RuledOut, Verdict, joined, overlaps
from reports.words import count, listed, number, span
from telemetry.figures.day import fpga_seconds
from telemetry.figures.outages import FEWEST_FAILURES, outages
from telemetry.figures.scope import FAILED, second_of

CODES = ("outage",)
_SILENT_BOARD = "Alert when jobs start and none is answered: the socket and its stats stay up, so a ping shows nothing."
_IDLE_S = 600  # with no job for longer, nobody knows whether the board stayed dead


def check(case: Case) -> Iterator[Verdict]:
    found = list(_from_requests(case))
    for source in (_from_fpga_counters, _from_fpga_silence, _from_health, _from_error_log):
        for finding in source(case):
            middle_served = case.served(finding.start_s + 1, finding.end_s - 1)["ok"]
            if (
                finding.duration_s >= case.limits.outage_s
                and not middle_served
                and not overlaps(finding.start_s, finding.end_s, found)
            ):
                found.append(finding)
    yield from found
    if requests := case.summary["requests"]:
        yield RuledOut(
            "outage",
            f"of {count(requests, 'request')}, {number(case.summary['failed'])} failed, and service never stopped",
        )
    elif case.has("fpga_samples", "inferences_total > 0"):
        yield RuledOut("outage", "whenever the server started jobs, it answered them")
    elif case.has("samples", "healthy"):
        yield NotChecked("outage", "requests: /health always passed somewhere, but it passes on a hung engine too")
    else:
        yield NotChecked(
            "outage", "requests (a run, a recording or an access log), or the FPGA server's per-second log"
        )


def _finding(case: Case, start_s: float, end_s: float, stopped: bool = False, **fields: Any) -> Finding:
    """`stopped` means that the server's own process was gone."""
    remedy = "Restart replicas one at a time, waiting for /health, and plan for a gap as long as one copy's start."
    if case.is_fpga:
        remedy = "Have a supervisor restart the chat server, and alert on its port." if stopped else _SILENT_BOARD
    title = f"nothing was served for {span(end_s - start_s)}"
    return Finding(
        code="outage", start_s=start_s, end_s=end_s, title=title, remedy=remedy, stories=("service",), rank=90, **fields
    )


def _from_requests(case: Case) -> Iterator[Finding]:
    for outage in outages(case.db, case.scope, case.limits.outage_s, case.limits.hung_s):
        during = case.during(outage.start_s - 0.001, outage.end_s).requests
        kinds = case.db.rows(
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
            "empty": "The server was up, and the board behind it was not." if case.is_fpga else None,
            "connect_error": "Nothing was listening: the server itself was down.",
        }.get(commonest)
        yield _finding(
            case,
            outage.start_s,
            outage.end_s,
            observed=observed,
            inferred=inferred,
            stopped=commonest == "connect_error",
            chart="outcomes",
            evidence={
                "denied": outage.denied,
                "failures": {k["kind"]: k["n"] for k in kinds},
                "stray_successes": outage.stray_successes,
            },
            query=(
                f"SELECT sent_at, outcome, http_status, latency_ms, error "
                f"{case.where('requests', outage.start_s, outage.end_s)} ORDER BY sent_at"
            ),
        )


def _from_fpga_counters(case: Case) -> Iterator[Finding]:
    """An outage looks idle in that log. Its sign is jobs starting while the count of answers stands still."""
    silent = f"""SELECT *, epoch(ts) AS at_s,
            count_if(restarted OR coalesce(answered, tokens) > 0) OVER (ORDER BY ts) AS subject
        FROM {fpga_seconds(case.scope)} QUALIFY inferences > 0 AND NOT restarted AND coalesce(answered, tokens) = 0"""
    stretches = case.stretches(silent, _IDLE_S, "sum(inferences) AS jobs", "arg_min(span_s, at_s) AS first_span_s")
    lasting = [stretch for stretch in stretches if stretch["n"] >= 3]
    for stretch in joined(lasting, lambda last, after: after["start_s"] - last["end_s"] <= 5, "jobs"):
        if stretch["jobs"] >= FEWEST_FAILURES:
            start_s, end_s = stretch["start_s"] - stretch["first_span_s"], stretch["end_s"]
            yield _finding(
                case,
                start_s,
                end_s,
                chart="outcomes",
                evidence={"unanswered_jobs": stretch["jobs"]},
                observed=(
                    f"The server started {count(stretch['jobs'], 'job')} and answered none, "
                    f"while its sockets stayed open."
                ),
                inferred="The board was unreachable. Visitors got silence or empty replies, and no error.",
                query=(
                    f"SELECT ts, inferences_total, answered_total, tokens_total, "
                    f"busy_share {case.where('fpga_samples', start_s, end_s)} ORDER BY ts"
                ),
            )


def _from_fpga_silence(case: Case) -> Iterator[Finding]:
    gaps = f"FROM {fpga_seconds(case.scope)} WHERE restarted AND source = 'log' AND span_s > 5"
    for gap in case.db.rows(f"SELECT epoch(ts) AS end_s, end_s - span_s AS start_s {gaps} ORDER BY ts"):
        start_s, end_s = gap["start_s"], gap["end_s"]
        yield _finding(
            case,
            start_s,
            end_s,
            chart="outcomes",
            evidence={"log_gap_s": round(end_s - start_s, 1)},
            observed="The server's log has no line for that time, and its counters then start from zero.",
            inferred="The chat server was not running.",
            stopped=True,
            query=f"SELECT ts, inferences_total, connections {case.where('fpga_samples', start_s, end_s)} ORDER BY ts",
        )


def _from_health(case: Case) -> Iterator[Finding]:
    # Only replicas that answered at some time: a mistyped URL is no outage.
    samples = case.scope.table("samples")
    down = f"""SELECT 0 AS subject, {second_of("ts")} AS at_s FROM {samples}
        WHERE replica IN (SELECT replica FROM {samples} WHERE healthy) GROUP BY at_s
        HAVING NOT bool_or(healthy)
            AND count(DISTINCT replica) = (SELECT count(DISTINCT replica) FROM {samples} WHERE healthy)"""
    for stretch in case.stretches(down, 3):
        start_s, end_s = stretch["start_s"], stretch["end_s"] + 1
        yield _finding(
            case,
            start_s,
            end_s,
            chart="load",
            evidence={"failed_health_rounds": stretch["n"]},
            observed="Every watched replica failed its health check.",
            inferred="Any request then would have failed.",
            query=f"SELECT ts, replica, healthy, error {case.where('samples', start_s, end_s)} ORDER BY ts, replica",
        )


def _from_error_log(case: Case) -> Iterator[Finding]:
    refusals = (
        f"SELECT 0 AS subject, epoch(ts) AS at_s FROM {case.scope.table('events')} WHERE code = 'no_live_upstreams'"
    )
    for stretch in case.stretches(refusals, 30) if not case.summary["requests"] else ():
        if stretch["n"] >= FEWEST_FAILURES:
            start_s, end_s = stretch["start_s"], stretch["end_s"] + 1
            yield _finding(
                case,
                start_s,
                end_s,
                chart="outcomes",
                evidence={"denied": stretch["n"]},
                observed=f"nginx refused {count(stretch['n'], 'request')} with 'no live upstreams'.",
                inferred="Without the access log, requests that got through meanwhile cannot be seen.",
                query=f"SELECT ts, subject, text {case.where('events', start_s, end_s)} ORDER BY ts",
            )
