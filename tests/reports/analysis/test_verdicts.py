"""Verdicts on SLOs and on whole runs."""

import pytest

from dashboards.site.findings import KeptFindings
from dashboards.site.recent import RecentDays
from dashboards.site.run_list import RunList
from reports.analysis.compare.runs import compare_runs
from reports.analysis.nights import judge_report_job
from reports.analysis.report import run_report
from reports.analysis.verdicts import RunVerdict
from support.rows import T0, plant, request
from telemetry.figures.scope import Scope
from telemetry.records import Cancellation, Event, EventCode, Tick


def listed(db, run):
    (row,), _ = RunList().rows(RecentDays(db, KeptFindings(), True), [run], [], "", [])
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
    rows = [request(n, ttft_ms=5, tpot_ms=5) for n in range(20)] + [request(10, 5000, "cancelled", error=error)] * 3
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
@pytest.mark.parametrize("error", [Cancellation.ON_PURPOSE, None], ids=["recorded", "a 499 in a log"])
def test_a_client_that_left(db, rule, left, verdict, error):
    rows = [request(n / 10, ttft_ms=5, tpot_ms=5) for n in range(100)]
    rows += [request(10, outcome="cancelled", error=error, **left) for _ in range(9)]
    report = judged(db, [rule], requests=rows)
    assert (report.slos[0].verdict, report.figures.totals.unanswered) == (verdict, 9 if verdict == "fail" else 0)


@pytest.mark.parametrize(
    ("fields", "cpu_share", "limited"),
    [
        ({}, 0.5, False),
        ({"doubt_ms": 20}, 0.5, True),
        ({"late_ms": 90}, 0.5, True),
        ({"end_doubt_ms": 44}, 0.5, True),
        ({}, 0.97, True),
    ],
)
def test_a_generator_that_fell_behind_gives_no_verdict(db, fields, cpu_share, limited):
    rows = [request(n, ttft_ms=100, **{"late_ms": 1, "doubt_ms": 0} | fields) for n in range(50)]
    ticks = [Tick("w0", T0 + n, 250, cpu_share, 1, 0, 1, True) for n in range(50)]
    summary = judged(db, ["ttft.p95<1s"], requests=rows, ticks=ticks)
    assert (summary.figures.generator.limited, summary.verdict) == (limited, "unknown" if limited else "pass")


OK = [request(n, ttft_ms=5, late_ms=0) for n in range(100)]
FAILED_ROWS = [request(n, 5, "http_error", "other") for n in range(101)]
HUNG = [request(n, 5000, "cancelled", "other", error=Cancellation.STALLED_AT_STOP) for n in range(101)]
LOST = Event(T0 + 5, "tidegauge", EventCode.WORKER_LOST, "worker w1 was lost")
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
        (["errors<1%"], {"requests": OK, "events": [LOST]}, "unknown", ["records_missing"]),
        ([], {"requests": OK, "events": [LOST]}, "unknown", ["records_missing"]),
        ([], {"requests": []}, "unknown", ["none_succeeded"]),
        ([], {"requests": OK, "ticks": BUSY}, "unknown", ["generator_limited"]),
    ],
)
@pytest.mark.e2e
def test_the_command_the_night_and_the_dashboard_give_a_run_one_verdict(db, rules, tables, verdict, problems):
    report = judged(db, rules, **tables)
    assert report.run_verdict == RunVerdict(verdict, problems)
    assert judge_report_job(report, []).verdict == (verdict or "pass")
    assert listed(db, report.run).verdict == (verdict or "no SLO")


@pytest.mark.e2e
def test_a_run_that_broke_off_is_no_pass_though_its_slo_was_met(db):
    run = plant(db, run={"source": "run", "status": "interrupted", "settings": {"slo": ["errors<1%"]}}, requests=OK)
    report = run_report(db, run, Scope.of(run))
    assert (report.slos[0].verdict, report.slos[0].reason, report.verdict) == ("unknown", "interrupted", "unknown")
    assert (listed(db, run).verdict, listed(db, run).note) == ("unknown", "interrupted")


@pytest.mark.parametrize(
    ("rule", "good", "bad", "verdict", "more_needed"),
    [
        ("ttft.p99<1s", 1, 0, "unknown", 99),
        ("ttft.p99<1s", 99, 0, "unknown", 1),
        ("ttft.p99<1s", 100, 0, "pass", 0),
        ("ttft.p50<1s", 19, 0, "unknown", 1),
        ("ttft.max<1s", 20, 0, "pass", 0),
        ("ttft.max<1s", 1, 1, "fail", 18),
        ("errors<1%", 1, 0, "unknown", 99),
        ("errors<0.1%", 500, 0, "unknown", 500),
        ("errors<1%", 5, 1, "fail", 94),  # one in a hundred would not be under 1% either
        ("ttft.p99<1s", 5, 1, "unknown", 94),  # one in a hundred may lie beyond a p99
        ("ttft.p99<1s", 5, 2, "fail", 93),
        ("ttft.p50<1s", 0, 1, "fail", 19),
        ("ttft.p50<1s", 1, 3, "fail", 16),
    ],
)
def test_a_pass_needs_enough_requests_to_have_shown_a_miss(db, rule, good, bad, verdict, more_needed):
    rows = [request(n, ttft_ms=5) for n in range(good)] + [request(n, 5, "http_error") for n in range(bad)]
    (slo,) = judged(db, [rule], requests=rows).slos
    assert (slo.verdict, slo.more_needed) == (verdict, more_needed)


@pytest.mark.parametrize("unsound", ["a", "b"])
@pytest.mark.parametrize("harm", [{"events": [LOST]}, {"run": {"source": "run", "status": "interrupted"}}])
@pytest.mark.e2e
def test_a_comparison_with_an_unsound_run_is_unknown_however_fast_it_was(db, unsound, harm):
    runs = [
        plant(db, name, requests=[request(n / 4, ms + n % 7) for n in range(800)], **(harm if name == unsound else {}))
        for name, ms in (("a", 300), ("b", 100), ("sound", 300), ("faster", 100))
    ]
    assert [compare_runs(db, *pair).verdict for pair in (runs[:2], runs[2:])] == ["unknown", "better"]
