"""The live views have no store, yet they must say what the report will."""

import itertools
from collections import Counter
from random import Random

import msgspec
import pytest

from dashboards.alarms import alarms
from reports.analysis.live import LiveStats
from reports.analysis.verdicts import judge_slos
from support.rows import T0, plant, request
from telemetry.figures.generator import generator_figures
from telemetry.figures.readings import readings_in
from telemetry.figures.scope import Scope
from telemetry.generator_health import BUSY_CPU_SHARE, GeneratorLimit
from telemetry.live.recent import RecentRows
from telemetry.metrics import LATENCY, SHARES, TIMINGS, Timing
from telemetry.records import FAILURES, Batch, Cancellation, GeneratorFault, Run, RunSource, RunStatus, Sample, Tick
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
            end_doubt_ms=44 if random.random() < odd_share else None,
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


def cut_off(random, row):
    """As the stop or a reader may leave it."""
    why = random.choice(list(Cancellation))
    return msgspec.structs.replace(row, outcome="cancelled", error=why, ttft_ms=random.choice([None, row.ttft_ms]))


@pytest.mark.e2e
def test_slo_verdicts_and_values_agree(db):
    rules = [f"{kind}{name}.{stat}{test}" for kind, name, stat, test in itertools.product(
        ("", "a:"), ("ttft", "latency", "tpot"), ("p50", "p90"), ("<200ms", "<=200ms"))]  # fmt: skip
    rules += ["errors<5%", "errors<=5%", "b:errors<=0%", "c:errors<1%", "cached>20%", "a:throughput>5"]
    seen = Counter()
    for random in map(Random, range(10)):
        db.execute("DELETE FROM requests")
        slos = list(
            map(parse_slo, rules if random.random() < 0.6 else ["latency.p50<300ms", "goodput>30%", "goodput>0.2/s"])
        )
        rows = [
            msgspec.structs.replace(r, late_ms=0, doubt_ms=0, end_doubt_ms=None, error=None)
            for r in random_requests(random)
        ]
        rows = [cut_off(random, row) if random.random() < 0.1 else row for row in rows]
        for row in rows:
            row.output_tokens, row.prompt_tokens = random.choice([None, 1, 20, 20]), 10
            row.cached_tokens = random.choice([None, 0, 5])
        live = both(db, slos, requests=rows)
        live.add(Batch(run=Run("run", "run", T0, "finished", started_at=T0)))
        for own, stored in zip(live.slo_results(False), judge_slos(db, SCOPE, slos, GeneratorFigures()), strict=True):
            assert msgspec.structs.replace(own, value=0) == msgspec.structs.replace(stored, value=0)
            assert own.value == (stored.value and pytest.approx(stored.value, rel=0.005))
            seen[own.verdict] += 1
    assert seen.keys() == set(Verdict)


class Judged(LiveStats):
    """With the present that a command gives it."""

    def __init__(self, slos):
        super().__init__(slos)
        self.rows = RecentRows("run")

    def add(self, batch):
        super().add(batch)
        self.rows.add(batch)
        self.present = self.rows.present(self.now_s)


def running(*rules, **settings):
    live = Judged(list(map(parse_slo, rules)))
    live.add(Batch(run=Run("run", RunSource.RUN, T0, RunStatus.RUNNING, started_at=T0, settings=settings)))
    return live


def tick(at_s, tokens=0, worker="w0"):
    return Tick(worker, T0 + at_s, 250, 0.1, 1, tokens, 1, True)


def test_the_p95_of_twelve_is_the_slowest_and_the_warm_up_is_left_out():
    live = running("latency.p95<25s", warmup_s=5)
    times_ms = [*range(9_800, 20_000, 1000), 31_400]
    live.add(Batch(requests=[request(1, 90_000), *(request(6 + n, ms) for n, ms in enumerate(times_ms))]))
    (result,) = live.slo_results(recent=False)
    assert (result.verdict, result.value, result.samples) == ("unknown", 31_400, 12)
    assert live.measured().percentiles_ms(LATENCY)[1] == 31_400


def test_a_hang_is_said_within_seconds_and_nothing_passes_meanwhile():
    live = running("ttft.p95<2s")
    live.add(Batch(requests=[request(n / 100, ttft_ms=50) for n in range(900)], ticks=[tick(10, 500)]))
    hung = [request(10, 1500, "cancelled", worker="w0") for _ in range(3)]
    live.add(Batch(opened=hung, progress=hung, ticks=[tick(12)]))
    assert (list(alarms(live)), live.slo_results(False)[0].verdict) == ([], "pass")
    live.add(Batch(ticks=[tick(17)]))
    assert [alarm.text for alarm in alarms(live)] == [
        "Nothing is being answered: no output for 7 s, and 3 requests are waiting."
    ]
    assert (live.slo_results(False)[0].verdict, live.slo_results(False)[0].open_past_limit) == ("unknown", 3)
    live.add(Batch(ticks=[tick(45)]))
    assert live.slo_results(recent=True)[0].verdict == "fail"


def test_long_replies_that_flow_are_no_hang_and_miss_only_the_limit_that_they_have_passed():
    live = running("ttft.p95<2s", "tpot.p95<30ms", "latency.p95<10s")
    flowing = [request(1, 1100, ttft_ms=100, tpot_ms=20, output_tokens=51, worker="w0") for _ in range(2)]
    served = [request(0, 500, ttft_ms=100, tpot_ms=20) for _ in range(20)]
    live.add(Batch(requests=served, opened=flowing, progress=flowing))
    live.add(Batch(ticks=[tick(21, 12)]))
    assert (live.unserved, [result.verdict for result in live.slo_results(False)]) == (None, ["pass", "pass", "fail"])


def test_refusals_are_no_answers_and_an_idle_server_is_no_alarm():
    live = running()
    live.add(Batch(requests=[request(0), request(-9, 2, "http_error")], ticks=[tick(60)]))
    assert live.unserved is None
    live.add(Batch(requests=[request(60 + n, 2, "connect_error") for n in range(7)], ticks=[tick(67)]))
    assert (live.unserved.held, live.unserved.failed) == (0, 7)


def test_one_refused_connection_is_said_within_seconds():
    live = running()
    live.add(Batch(requests=[request(0), request(8, 2, "connect_error")], ticks=[tick(11)]))
    assert [alarm.text for alarm in alarms(live)] == [
        "Nothing is being answered: no output for 3 s, and 1 request failed."
    ]


def test_nothing_passes_once_a_worker_is_no_longer_heard():
    live = running("errors<1%")
    live.add(
        Batch(
            requests=[request(0) for _ in range(100)], opened=[request(1, None, worker="w1")], ticks=[tick(1, 5, "w1")]
        )
    )
    live.add(Batch(ticks=[tick(9, 5)]))
    assert live.slo_results(False)[0].reason == "records_missing"
    assert "Worker w1 has not been heard for 8 s" in next(alarms(live)).text


def test_a_replica_that_is_down_has_no_rate():
    live = running()
    live.add(Batch(samples=[Sample(T0 + s, "a:1", True, output_tokens_total=140 * s) for s in range(5)]))
    assert live.replicas["a:1"].recent_tokens_per_s == 140
    live.add(Batch(samples=[Sample(T0 + 5, "a:1", False, "no connection")]))
    assert live.replicas["a:1"].recent_tokens_per_s is None


@pytest.mark.e2e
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
    assert (live.measured_tokens, live.recent_tokens_per_s) == (300, 100)
    assert db.values(f"SELECT sum(output_tokens), count_if(restarted) FROM {readings_in(db, SCOPE).growth()}") == (
        300,
        1,
    )
