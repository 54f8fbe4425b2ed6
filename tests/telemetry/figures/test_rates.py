"""Each rate has one definition, however short or bunched the span."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reports.analysis.compare.runs import compare_runs
from reports.documents.comparison import comparison_warnings
from support.rows import T0, plant, request
from telemetry.figures.scope import Scope
from telemetry.figures.summary import summarize
from telemetry.records import Sample
from telemetry.store.db import in_memory
from telemetry.store.pruning import drop_rows

SENT_S = st.floats(0, 0.05) | st.floats(0, 100) | st.sampled_from([0, 45])


@settings(max_examples=25)
@given(st.lists(st.tuples(SENT_S, st.floats(1, 30_000), st.sampled_from("ab")), min_size=1, max_size=30))
@pytest.mark.e2e
def test_no_peak_is_below_its_mean_and_no_rate_above_what_the_rows_allow(rows):
    db = in_memory()
    run = plant(db, requests=[request(at_s, took_ms, kind=kind, output_tokens=10) for at_s, took_ms, kind in rows])
    figures, span_s = summarize(db, Scope.of(run)), max(s + ms / 1000 for s, ms, _ in rows) - min(rows)[0]
    for part in (figures, *figures.by_kind.values()):
        totals = part.totals
        assert totals.sent_per_s == pytest.approx(totals.requests / span_s, rel=0.01)
        assert totals.requests_per_s * 0.999999 <= part.peaks.peak_requests_per_s
        assert part.peaks.peak_requests_per_s <= 1.01 * totals.requests / min(span_s, 30)
    compared = {change.metric.key: change.a for change in compare_runs(db, run, run).changes}
    assert compared["output_tokens_per_s"] == pytest.approx(figures.totals.output_tokens_per_s, rel=1e-4)


def test_open_load_was_sent_over_its_schedule(db):
    scheduled = {"source": "run", "settings": {"load_model": "rate", "duration_s": 10}}
    run = plant(db, run=scheduled, requests=[request(n / 5, 30_000) for n in range(50)])
    totals = summarize(db, Scope.of(run)).totals
    assert (totals.sent_per_s, totals.requests_per_s) == pytest.approx((5, 50 / 39.8))


@pytest.mark.parametrize(
    "run",
    [
        {"source": "run", "settings": {"load_model": "rate", "duration_s": 30}},
        {"source": "run", "settings": {"load_model": "users", "duration_s": 30}},
        {"source": "record"},
    ],
    ids=["at a rate", "users who think", "recorded"],
)
def test_a_rate_is_over_the_whole_run_though_its_requests_fell_in_a_part(db, run):
    rows = [request(9 + n, 1000, output_tokens=250) for n in range(12)]
    totals = summarize(db, Scope.of(plant(db, run=run | {"ended_at": T0 + 30}, requests=rows))).totals
    assert (totals.duration_s, totals.output_tokens_per_s, totals.sent_per_s) == pytest.approx((30, 100, 0.4))


def test_a_zoomed_rate_is_over_the_span_however_long_its_replies_took(db):
    run = plant(db, requests=[request(n / 1.8, 20_000) for n in range(180)])
    totals = summarize(db, Scope.of(run).within(T0 + 40, T0 + 50)).totals
    assert (totals.requests, totals.sent_per_s) == (18, pytest.approx(1.8))


def test_the_time_between_two_recordings_is_no_part_of_a_rate(db):
    for name, start_s in (("a", 0), ("b", 1000)):
        run = {"source": "record", "started_at": T0 + start_s, "ended_at": T0 + start_s + 100}
        plant(db, name, run, requests=[request(start_s + n) for n in range(100)])
    figures = summarize(db, Scope(("a", "b")))
    assert (figures.totals.sent_per_s, figures.generator.unrecorded_s) == pytest.approx((1, 900))


def test_a_replicas_rate_keeps_the_time_in_which_its_metrics_were_blocked(db):
    def reading(n):
        if 5 <= n % 20 < 15:
            return Sample(T0 + n, "a:1", healthy=True, error="timeout")
        return Sample(T0 + n, "a:1", healthy=True, running=1, output_tokens_total=44 * (n // 20))

    run = plant(db, samples=[reading(n) for n in range(101)])
    assert summarize(db, Scope.of(run)).replicas.sum.output_tokens_per_s == pytest.approx(2.2)


@pytest.mark.parametrize("before_s", [50, 500])
def test_pruned_downtime_is_unknown(db, before_s):
    a, b = (plant(db, name, requests=[request(n / 10) for n in range(2000)]) for name in "ab")
    drop_rows(db, "a", T0 + before_s, None)
    comparison = compare_runs(db, a, b)
    downtime = next(change for change in comparison.changes if change.metric.key == "downtime_s")
    assert (downtime.a, downtime.verdict, comparison.verdict) == (None, "unknown", "unknown")
    assert "Rows of run A were pruned" in next(comparison_warnings(comparison))
