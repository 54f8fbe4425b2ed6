"""Verdicts on SLOs and on whole runs."""

import pytest

from dashboards.site.run_list import RunList
from reports.analysis.nights import judge_report_job
from reports.analysis.report import run_report
from reports.analysis.verdicts import RunVerdict
from support.rows import T0, plant, request
from telemetry.figures.scope import Scope
from telemetry.records import Cancellation, Tick


def listed(db, run):
    (row,), _ = RunList().rows(db, [run], [], "", [])
    return row


def judged(db, rules, **tables):
    run = plant(db, run={"source": "run", "settings": {"slo": rules}}, **tables)
    return run_report(db, run, Scope.of(run))


@pytest.mark.parametrize(
    ("rule", "error", "verdict"),
    [
        ("latency.p95<1s", Cancellation.OPEN_AT_STOP, "fail"),
        ("ttft.p95<1s", Cancellation.OPEN_AT_STOP, "fail"),
        ("latency.p95<9s", Cancellation.OPEN_AT_STOP, "pass"),
        ("errors<1%", Cancellation.STALLED_AT_STOP, "unknown"),
        ("tpot.p95<1s", Cancellation.STALLED_AT_STOP, "unknown"),
        ("other:latency.p95<9s", Cancellation.OPEN_AT_STOP, "unknown"),
    ],
)
def test_a_hung_server_cannot_pass(db, rule, error, verdict):
    rows = [request(n, ttft_ms=5, tpot_ms=5) for n in range(10)] + [request(10, 5000, "cancelled", error=error)] * 3
    (slo,) = judged(db, [rule], requests=rows).slos
    assert slo.verdict == verdict
    assert verdict != "fail" or (slo.open_past_limit, slo.oldest_open_ms) == (3, 5000)


@pytest.mark.parametrize("rule", ["errors<1%", "latency.p95<1s"])
@pytest.mark.parametrize(
    ("left", "verdict"),
    [
        ({"latency_ms": 5000}, "fail"),
        ({"latency_ms": 5000, "ttft_ms": 5, "tpot_ms": 50, "output_tokens": 99}, "pass"),
        ({"latency_ms": 30_000, "ttft_ms": 5, "tpot_ms": 50, "output_tokens": 9}, "fail"),
        ({"latency_ms": 300}, "pass"),
    ],
    ids=["after silence", "during a flowing reply", "after a reply froze", "at once"],
)
def test_a_client_that_left(db, rule, left, verdict):
    rows = [request(n, ttft_ms=5, tpot_ms=5) for n in range(10)]
    rows += [request(10, outcome="cancelled", error=Cancellation.ON_PURPOSE, **left) for _ in range(3)]
    report = judged(db, [rule], requests=rows)
    assert (report.slos[0].verdict, report.figures.totals.unanswered) == (verdict, 3 * (verdict == "fail"))


@pytest.mark.parametrize(
    ("fields", "cpu_share", "limited"),
    [({}, 0.5, False), ({"doubt_ms": 20}, 0.5, True), ({"late_ms": 90}, 0.5, True), ({}, 0.97, True)],
)
def test_a_generator_that_fell_behind_gives_no_verdict(db, fields, cpu_share, limited):
    rows = [request(n, ttft_ms=100, **{"late_ms": 1, "doubt_ms": 0} | fields) for n in range(50)]
    ticks = [Tick("w0", T0 + n, 250, cpu_share, 1, 0, 1, True) for n in range(50)]
    summary = judged(db, ["ttft.p95<1s"], requests=rows, ticks=ticks)
    assert (summary.figures.generator.limited, summary.slo_verdict) == (limited, "unknown" if limited else "pass")


OK = [request(n, ttft_ms=5, late_ms=0) for n in range(10)]
FAILED_ROWS = [request(n, 5, "http_error", "other") for n in range(11)]
HUNG = [request(n, 5000, "cancelled", "other", error=Cancellation.STALLED_AT_STOP) for n in range(11)]
BUSY = [Tick("w0", T0 + n, 250, 0.99, 1, 0, 1, True) for n in range(9)]


@pytest.mark.parametrize(
    ("rules", "tables", "verdict", "problems"),
    [
        ([], {"requests": OK}, None, []),
        (["errors<1%"], {"requests": OK}, "pass", []),
        (["errors<1%"], {"requests": OK + FAILED_ROWS}, "fail", ["mostly_failed"]),
        (["chat:errors<1%"], {"requests": OK + FAILED_ROWS}, "unknown", ["mostly_failed"]),
        (["chat:errors<1%"], {"requests": OK + FAILED_ROWS[1:]}, "pass", []),
        (["chat:latency.p95<1s"], {"requests": OK + HUNG}, "unknown", ["mostly_failed"]),
        (["errors<=100%"], {"requests": FAILED_ROWS}, "unknown", ["none_succeeded"]),
        ([], {"requests": []}, "unknown", ["none_succeeded"]),
        ([], {"requests": OK, "ticks": BUSY}, "unknown", ["generator_limited"]),
    ],
)
def test_the_command_the_night_and_the_dashboard_give_a_run_one_verdict(db, rules, tables, verdict, problems):
    report = judged(db, rules, **tables)
    assert report.run_verdict == RunVerdict(verdict, problems)
    assert judge_report_job(report, []).verdict == (verdict or "pass")
    assert listed(db, report.run).verdict == (verdict or "no SLO")


def test_a_run_that_broke_off_is_no_pass_though_its_slo_was_met(db):
    run = plant(db, run={"source": "run", "status": "interrupted", "settings": {"slo": ["errors<1%"]}}, requests=OK)
    report = run_report(db, run, Scope.of(run))
    assert (report.slo_verdict, report.run_verdict.verdict) == ("pass", "unknown")
    assert (listed(db, run).verdict, listed(db, run).note) == ("unknown", "interrupted")
