"""Each figure against a brute-force count."""

import itertools
import math
from collections import Counter
from fractions import Fraction
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reports.analysis.report import run_report
from reports.to_json import to_json
from support.rows import T0, plant, request
from telemetry.figures import windows
from telemetry.figures.drift import latency_drift
from telemetry.figures.overlap import peak_in_flight
from telemetry.figures.scope import Scope
from telemetry.figures.series import Series
from telemetry.records import FAILURES, Cancellation, Connection
from telemetry.slo import parse_slo
from telemetry.store.access import find_run
from telemetry.store.db import in_memory
from telemetry.units import iso

SCOPE = Scope(("run",))
DB = in_memory()


def rank(values, percent):
    return sorted(values)[math.ceil(Fraction(percent, 100) * len(values)) - 1] if values else None


def planted(**tables):
    for table in ("runs", "requests", "connections", "ticks"):
        DB.execute(f"DELETE FROM {table}")
    plant(DB, **tables)
    DB.execute("UPDATE requests SET unanswered = false")  # which of them count has tests of its own
    return DB


def reported(db, *rules):
    return to_json(run_report(db, find_run(db, "run"), SCOPE, list(map(parse_slo, rules))))


def traffic(seed):
    """Times on a coarse grid, so that ties and exact edges are common."""
    random = Random(seed)
    step_s, slowest = random.choice([0.25, 1, 30]), random.choice([3, 400])
    return [
        request(
            random.randrange(160) * step_s,
            random.randrange(slowest) * 250.0,
            random.choice(["ok"] * 6 + ["timeout", "empty", "cancelled", "superseded"]),
            random.choice(["a", "a", "b"]),
            ttft_ms=random.choice([None, random.random()]),
            tpot_ms=random.random(),
            output_tokens=random.choice([None, 7]),
            wait_ms=random.choice([None, 300.0]),
            visitor=random.choice([None, *"uvwxyz", str(random.random())]),
            error=random.choice([None, Cancellation.OPEN_AT_STOP]),
        )
        for _ in range(random.choice([1, 2, 30, 200]))
    ]


def between(rows, start, length):
    return [row for row in rows if start <= row.sent_at < start + length]


def starts(rows, whole):
    """Of the windows that hold any of `rows`, and lie within the whole run. A shorter run is one window."""
    first, last = (int(edge(row.sent_at for row in whole)) for edge in (min, max))
    near = {first} | {int(row.sent_at) + shift for row in rows for shift in range(-31, 3)}
    return sorted(start for start in near if first <= start <= max(first, last + 1 - 30))


def brute_worst(rows, whole, fewest):
    ok = [row for row in rows if row.outcome == "ok"]
    found = [(start, [row.latency_ms for row in between(ok, start, 30)]) for start in starts(ok, whole)]
    found = [{"start": iso(s), "p95_ms": rank(v, 95), "requests": len(v)} for s, v in found if len(v) >= fewest]
    return max(found, key=lambda window: window["p95_ms"], default=None)


def brute(rows, whole, duration_s):
    figures = {"requests": len(rows), "outcomes": Counter(row.outcome for row in rows)}
    figures["output_tokens"] = sum(row.output_tokens or 0 for row in rows) or None
    for name in ("ttft_ms", "latency_ms", "tpot_ms"):
        values = [getattr(row, name) for row in rows if row.outcome == "ok" and getattr(row, name) is not None]
        figures[name] = {f"p{p}": rank(values, p) for p in (50, 95, 99)} | {
            "max": rank(values, 100),
            "count": len(values),
        }
    figures["worst_window"], figures["worst_window_min20"] = (brute_worst(rows, whole, n) for n in (1, 20))
    spans = [(start, between(rows, start, 30)) for start in starts(rows, whole)]
    spans = [{"start": iso(s), "failed": sum(r.outcome in FAILURES for r in v), "requests": len(v)} for s, v in spans]
    figures["worst_error_window"] = max((s for s in spans if s["failed"]), key=lambda s: s["failed"], default=None)
    mean_per_s = len(rows) / duration_s if duration_s else 0
    figures["peak_requests_per_s"] = pytest.approx(max(max(s["requests"] for s in spans) / 30, mean_per_s), rel=1e-4)
    figures["peak_in_flight"] = max(
        sum(r.sent_at <= o.sent_at < r.sent_at + r.latency_ms / 1000 for r in rows) for o in rows
    )
    known = sorted((row for row in rows if row.visitor), key=lambda row: (row.sent_at, row.visitor))
    hours = [
        {"start": iso(r.sent_at), "visitors": len({o.visitor for o in between(known, r.sent_at, 1800)})} for r in known
    ]
    figures["busiest_half_hour"] = max(hours, key=lambda hour: hour["visitors"], default=None)
    bursts = [(sum(o.visitor == r.visitor for o in between(known, r.sent_at, 300)), r) for r in known]
    figures["heaviest_burst"] = None
    if bursts:
        (most, first), worst = max(bursts, key=lambda burst: burst[0]), figures["worst_window"]
        overlaps = worst and iso(first.sent_at - 30) < worst["start"] < iso(first.sent_at + 300)
        burst = {"visitor": first.visitor, "start": iso(first.sent_at), "requests": most}
        figures["heaviest_burst"] = burst | {"overlaps_worst_window": overlaps}
    return figures


@pytest.mark.parametrize("seed", range(24))
def test_every_figure_overall_and_by_kind(seed):
    rows = traffic(seed)
    summary = reported(planted(requests=rows), "latency.p75<20s", "errors<25%")
    duration_s = max(row.sent_at + row.latency_ms / 1000 for row in rows) - min(row.sent_at for row in rows)
    for kind, figures in {None: summary, **summary["by_kind"]}.items():
        expected = brute([row for row in rows if kind in (None, row.kind)], rows, duration_s)
        assert {key: figures[key] for key in expected} == expected
    for rate in ("sent_per_s", "requests_per_s", "output_tokens_per_s"):
        assert sum(figures[rate] or 0 for figures in summary["by_kind"].values()) == pytest.approx(summary[rate] or 0)
    ended = [row for row in rows if row.outcome == "ok" or row.outcome in FAILURES]
    felt = [row.latency_ms + (row.wait_ms or 0) if row.outcome == "ok" else math.inf for row in ended]
    overdue = [
        math.inf for r in rows if r.outcome == "cancelled" and r.error and r.latency_ms + (r.wait_ms or 0) >= 20_000
    ]
    if len(ended) >= 20:
        verdicts = [rank(felt + overdue, 75) < 20_000, felt.count(math.inf) / len(ended) < 0.25]
        assert [slo["verdict"] for slo in summary["slos"]] == ["pass" if met else "fail" for met in verdicts]
        assert summary["goodput"]["requests"] == sum(value < 20_000 for value in felt)


@pytest.mark.e2e
@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 70), st.integers(0, 6)), min_size=1, max_size=120))
def test_worst_windows_with_many_ties(points):
    rows = [request(at_s, float(latency)) for at_s, latency in points]
    found = windows.window_figures(planted(requests=rows), SCOPE)
    assert to_json([found.worst_p95, found.worst_p95_of_enough]) == [brute_worst(rows, rows, n) for n in (1, 20)]


@pytest.mark.e2e
@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 20), st.none() | st.integers(1, 9)), min_size=1, max_size=30))
def test_peak_connections(sockets):
    records = [Connection(str(n), T0 + a, closed_at=b and T0 + a + b) for n, (a, b) in enumerate(sockets)]
    peak = max(sum(a <= at < a + (b or 99) for a, b in sockets) for at in range(21))
    assert reported(planted(connections=records))["peak_connections"] == peak


@pytest.mark.parametrize("seed", range(6))
def test_a_batch_is_counted_once_though_its_replies_straggle(seed):
    random, rows, sizes = Random(seed), [], []
    for batch in range(20):  # back to back, 100 ms each
        sizes.append(random.randint(1, 16))
        for _ in range(sizes[-1]):
            waited_ms = random.randrange(20)
            rows.append(request(batch / 10 - waited_ms / 1000, waited_ms + 100.0 + random.randrange(9), infer_ms=100))
    summary = reported(planted(requests=rows))
    spans = [(round((row.sent_at - T0) * 1000), row.latency_ms) for row in rows]
    waiting = {at for start, length in spans for at in range(start, start + int(length) - 100)}
    total = max(start + length for start, length in spans) - min(spans)[0]
    assert summary["peak_inferences"] == max(sizes)
    assert summary["queue_empty_share"] == pytest.approx(1 - len(waiting) / total)


def test_unknown_is_null_never_zero():
    summary = reported(planted(requests=[request(0, None)]), "ttft.p95<1s")
    keys = (
        "output_tokens",
        "worst_window",
        "peak_in_flight",
        "peak_inferences",
        "queue_empty_share",
        "peak_connections",
    )
    assert [summary[key] for key in keys] == [None] * len(keys)
    assert (summary["verdict"], summary["generator"]["limited"], summary["goodput"]["share"]) == ("unknown", None, None)


@pytest.mark.parametrize("seed", range(20))
def test_the_peak_is_exact_across_many_slices(seed):
    random = Random(seed)
    longest = random.choice([2, 30, 3000])
    spans = [(random.randrange(2000), random.randrange(longest)) for _ in range(1500)]
    changes = sorted(change for at, length in spans if length for change in ((at, 1), (at + length, -1)))
    db = planted(requests=[request(at / 8, length * 125.0) for at, length in spans])
    levels = dict(zip((at for at, _ in changes), itertools.accumulate(change for _, change in changes), strict=True))
    assert peak_in_flight(db, SCOPE) == max(levels.values())
    at_each = list(itertools.accumulate(range(2000), lambda level, at: levels.get(at, level), initial=0))[1:]
    for second, charted in Series(db, SCOPE, T0 + 10, T0 + 249).concurrency()["in flight"]:
        assert charted == max(at_each[(second - T0) * 8 - 1 : (second - T0 + 1) * 8])


@pytest.mark.parametrize(("growth", "count", "trends"), [(1, 90, {"flat", "unclear"}), (3, 900, {"rising"})])
def test_noise_is_not_called_drift(growth, count, trends):
    def trend(random):
        rows = [request(n, random.lognormvariate(5, 1) * growth ** (n / count)) for n in range(count)]
        return latency_drift(planted(requests=rows), SCOPE).trend

    assert {trend(Random(seed)) for seed in range(12)} == trends


@pytest.mark.parametrize("seed", range(8))
def test_a_spans_worst_window_is_never_worse_than_its_runs(seed):
    random = Random(seed)
    db = planted(requests=[request(random.uniform(0, 200), random.lognormvariate(5, 1)) for _ in range(400)])
    whole = windows.window_figures(db, SCOPE)
    for _ in range(5):
        since_s = T0 + random.uniform(5, 150)
        part = windows.window_figures(db, SCOPE.within(since_s, since_s + random.uniform(32, 60))).worst_p95
        assert part.p95_ms <= whole.worst_p95.p95_ms
        assert part.start.timestamp() >= since_s
    assert windows.window_figures(db, SCOPE.within(T0 + 50, T0 + 60)).worst_p95 is None
