import itertools

import msgspec
import pytest

from reports.analysis.capacity.ceiling import conclude
from reports.analysis.capacity.results import SearchEnd, Step, StepReason
from reports.analysis.capacity.step import StepJudge, StepRules
from reports.to_json import to_json
from support.rows import T0, plant, request
from telemetry.records import LoadModel, Tick
from telemetry.slo import parse_slo


@pytest.mark.parametrize(("latency_growth", "why"), [(0, None), (0.2, StepReason.GROWING_QUEUE)])
def test_sessions_building_up_are_no_queue(db, latency_growth, why):
    """Ten sessions start each second, and each sends five requests, 6 s apart."""
    sent = [(n / 10 + 6 * turn, str(n)) for n in range(900) for turn in range(5)]
    spans = [(at_s, at_s + 2 + latency_growth * at_s, session) for at_s, session in sent]
    judge = StepJudge(db, "run", StepRules(LoadModel.RATE, [], 20, 80), 10, T0, 1)
    for now_s in itertools.count(20, 5):
        db.execute("DELETE FROM runs; DELETE FROM requests; DELETE FROM open_requests; DELETE FROM ticks")
        rows = [(b <= now_s, request(a, (b - a) * 1000, session_id=s)) for a, b, s in spans if a < now_s]
        ticks = [Tick("w", T0 + t, 1000, 0, 0, 9, sum(a <= t < b for a, b, _ in spans), True) for t in range(now_s)]
        ended, still_open = ([row for done, row in rows if done == wanted] for wanted in (True, False))
        plant(db, requests=ended, open_requests=still_open, ticks=ticks)
        if step := judge.judge(T0 + now_s):
            break
    assert step.reason == why
    assert why or step.requests_per_s == pytest.approx(50, rel=0.15)


def test_a_level_that_a_lost_worker_never_reached_cannot_pass(db):
    ticks = [Tick("w0", T0 + n, 1000, 0, 0, 9, 1, True) for n in range(21)]
    run = plant(db, requests=[request(n / 5) for n in range(99)], ticks=ticks)
    rules = StepRules(LoadModel.USERS, [], 20, 80)
    steps = [StepJudge(db, "run", rules, workers, T0, workers).judge(T0 + 20) for workers in (1, 2)]
    assert [(step.verdict, step.reason) for step in steps] == [("pass", None), ("unknown", StepReason.RECORDS_MISSING)]
    assert conclude(run, steps, SearchEnd.LAST_STEP).highest_without_errors.level == 1
    kept = [msgspec.json.decode(msgspec.json.encode(step), type=Step) for step in steps]
    assert to_json(kept) == to_json(steps)
    assert [step.is_trusted for step in kept] == [True, False]


@pytest.mark.parametrize(("is_streaming", "reason"), [(False, StepReason.HUNG), (True, None)])
def test_a_step_at_which_the_server_hangs_fails_and_one_with_long_replies_goes_on(db, is_streaming, reason):
    ticks = [Tick("w0", T0 + n, 1000, 0, 0, 9 * (n < 5 or is_streaming), 4, True) for n in range(21)]
    told = request(5, 1000, "cancelled", worker="w0", streamed=True)
    if is_streaming:
        told = request(5, 1000, worker="w0", ttft_ms=9, tpot_ms=10, output_tokens=100, max_gap_ms=10)
    served, held = [request(n / 5, ttft_ms=9) for n in range(25)], [told for _ in range(4)]
    run = plant(db, requests=served, open_requests=held, ticks=ticks)
    step = StepJudge(db, "run", StepRules(LoadModel.USERS, [], 30, 80), 4, T0 + 4, 1).judge(T0 + 20)
    assert (step and step.reason) == reason
    assert is_streaming or (step.verdict, conclude(run, [step], SearchEnd.HUNG).verdict) == ("fail", "fail")


FLOWING = {"latency_ms": 1000, "ttft_ms": 9, "tpot_ms": 10, "output_tokens": 100, "max_gap_ms": 10}


@pytest.mark.parametrize(
    ("slo", "at_s", "known", "verdict"),
    [
        pytest.param("ttft.p95<500ms", 19.1, {"latency_ms": None, "outcome": "cancelled"}, "unknown", id="just sent"),
        pytest.param("tpot.p95<20ms", 12, FLOWING, "unknown", id="flowing at the pace of its last report"),
        pytest.param("latency.p95<5s", 12, FLOWING, "fail", id="flowing for longer than the limit"),
        pytest.param("ttft.p95<500ms", 18, {"latency_ms": 1000, "outcome": "cancelled"}, "fail", id="seen silent"),
    ],
)
def test_requests_open_at_a_steps_deadline_fail_it_only_by_what_is_known_of_them(db, slo, at_s, known, verdict):
    ticks = [Tick("w0", T0 + n, 1000, 0, 0, 9, 4, True) for n in range(21)]
    served = [request(5 + n / 2, **FLOWING) for n in range(27)]
    plant(db, requests=served, open_requests=[request(at_s, worker="w0", **known) for _ in range(4)], ticks=ticks)
    step = StepJudge(db, "run", StepRules(LoadModel.USERS, [parse_slo(slo)], 10, 20, 1), 4, T0, 1).judge(T0 + 20)
    assert step.verdict == verdict


def test_a_step_that_is_shorter_than_a_window_is_one_window(db):
    ticks = [Tick("w0", T0 + n, 1000, 0, 0, 9, 1, True) for n in range(61)]
    plant(db, requests=[request(n / 5, 100 if n >= 100 else 900) for n in range(300)], ticks=ticks)
    step = to_json(StepJudge(db, "run", StepRules(LoadModel.USERS, [], 20, 80), 1, T0 + 25, 1).judge(T0 + 45.5))
    assert (step["worst_window"]["p95_ms"], step["worst_window"]["requests"]) == (100, step["requests"])
