"""The live views have no store, yet they must say what the report will."""

import itertools
from collections import Counter
from random import Random

import msgspec
import pytest

from dashboards.live import LiveStats
from reports.analysis.verdicts import judge_slos
from support.rows import T0, plant, request
from telemetry.figures.generator import generator_figures
from telemetry.figures.readings import readings_in
from telemetry.figures.scope import Scope
from telemetry.generator_health import BUSY_CPU_SHARE, GeneratorLimit
from telemetry.metrics import SHARES, TIMINGS, Timing
from telemetry.records import FAILURES, Batch, GeneratorFault, Sample, Tick
from telemetry.results import GeneratorFigures, Verdict
from telemetry.slo import parse_slo

SCOPE = Scope(("run",))


def random_requests(random):
    """Ended requests, on a coarse grid so that many fall exactly on a limit."""

    def some_ms():
        return random.choice([None, 0.0, 5.0, 25.0, 26.0, 100.0, 200.0, 600.0])

    odd_share, failed_share = random.choice([0, 0.02, 0.3]), random.choice([0, 0.05, 0.3])
    return [
        request(
            n,
            random.choice([100.0, 200.0, 600.0]),
            random.choice(FAILURES) if random.random() < failed_share else random.choice(["ok"] * 9 + ["superseded"]),
            random.choice("ab"),
            ttft_ms=random.choice([0.0, 100.0, 200.0]) if n else 100.0,
            tpot_ms=some_ms() if n else 5.0,
            max_gap_ms=some_ms(),
            wait_ms=some_ms(),
            late_ms=(some_ms() or 0.0) if random.random() < odd_share else 0.0,
            doubt_ms=some_ms() if random.random() < odd_share else None,
            error=random.choice([*GeneratorFault, "HTTP 500"]) if random.random() < odd_share / 9 else None,
        )
        for n in range(random.choice([20, 60]))
    ]


def both(db, slos=(), **tables):
    plant(db, **tables)
    live = LiveStats(slos)
    live.add(Batch(**tables))
    return live


@pytest.mark.parametrize("metric", [*TIMINGS, *(share for share in SHARES if share.slo_name)], ids=lambda m: m.key)
def test_each_metric_is_the_same_in_python_and_in_sql(db, metric):
    rows = [row for seed in range(8) for row in random_requests(Random(seed))]
    plant(db, requests=rows)
    if isinstance(metric, Timing):
        sql, expected = f"{metric.sql}, {metric.felt_sql()}", [(metric.of_request(r), metric.felt_ms(r)) for r in rows]
    else:
        sql, expected = f"if({metric.whole_sql}, {metric.part_sql}, NULL)", [(metric.of_request(r),) for r in rows]
    assert db.tuples(f"SELECT {sql} FROM requests ORDER BY rowid") == expected


def test_slo_verdicts_agree(db):
    rules = [f"{kind}{name}.{stat}{test}" for kind, name, stat, test in itertools.product(
        ("", "a:"), ("ttft", "latency", "tpot"), ("p50", "p90"), ("<200ms", "<=200ms", "<700ms"))]  # fmt: skip
    slos, seen = list(map(parse_slo, [*rules, "errors<5%", "errors<=5%", "b:errors<=0%", "c:errors<1%"])), Counter()
    for seed in range(8):
        db.execute("DELETE FROM requests")
        rows = [msgspec.structs.replace(r, late_ms=0, doubt_ms=0, error=None) for r in random_requests(Random(seed))]
        _, whole = both(db, slos, requests=rows).tallies()
        verdicts = [result.verdict for result in judge_slos(db, SCOPE, slos, GeneratorFigures())]
        assert list(map(whole.slo_verdict, slos)) == verdicts
        seen.update(verdicts)
    assert seen.keys() == set(Verdict)


def test_the_generators_health_agrees(db):
    seen = set()
    for random in map(Random, range(40)):
        db.execute("DELETE FROM requests; DELETE FROM ticks")
        busy_share = random.choice([0, 0.1, 0.3])
        ticks = [
            Tick(f"w{w}", T0 + n, 250, 0.95 if random.random() < busy_share else BUSY_CPU_SHARE, 1, 0, 1, True)
            for n in range(20)
            for w in range(3)
        ]
        _, whole = both(db, requests=random_requests(random), ticks=ticks).tallies()
        assert whole.health == generator_figures(db, SCOPE).health
        seen |= set(whole.health.limits() or [None])
    assert seen == {*GeneratorLimit, None}


def test_a_start_time_that_wobbles_is_no_restart_and_any_counters_fall_is_one(db):
    def reading(second, prompt_tokens):
        counters = {"output_tokens_total": 100 * second, "prompt_tokens_total": prompt_tokens}
        return Sample(T0 + second, "a:1", process_started_s=T0 + second % 2 / 100, **counters)

    samples = [reading(0, 50), reading(1, 60), Sample(T0 + 2, "a:1", error="timeout"), reading(3, 70), reading(4, 5)]
    live = both(db, samples=samples).replicas["a:1"]
    assert (live.output_tokens, live.recent_tokens_per_s) == (300, 100)
    assert db.values(f"SELECT sum(output_tokens), count_if(restarted) FROM {readings_in(db, SCOPE).growth()}") == (
        300,
        1,
    )
