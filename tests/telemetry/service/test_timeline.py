"""The timeline's states, on planted rows."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.findings import explain, near, spans
from support.rows import T0, plant, request
from telemetry.figures.scope import Scope
from telemetry.records import Event, EventCode, Sample
from telemetry.service.spells import Lane, State
from telemetry.service.timeline import timeline_of
from telemetry.store.db import in_memory

STREAM = {"ttft_ms": 100, "max_gap_ms": 20, "tpot_ms": 10, "output_tokens": 41, "prompt_tokens": 1000}


def served(seconds, **fields):
    return [request(at_s, 500, **STREAM | fields) for at_s in seconds]


def held(seconds, until_s, **fields):
    waits_ms = [(at_s, (until_s - at_s) * 1000) for at_s in seconds]
    return [request(at_s, ms + 400, **STREAM | fields | {"ttft_ms": ms}) for at_s, ms in waits_ms]


def refused(seconds, status=404, **fields):
    return [request(at_s, 1, "http_error", http_status=status, **fields) for at_s in seconds]


def timeline(db, **tables):
    plant(db, **tables)
    return timeline_of(db, Scope(("run",)))


def told(found):
    return [(s.state, s.lane.name, s.lane.replica, round(s.start_s - T0), round(s.end_s - T0)) for s in found.spells]


def test_each_state(db):
    rows = served([*range(100), *range(130, 200), *range(230, 300, 2), *range(400, 410)])
    found = timeline(db, requests=rows + held(range(100, 130), 130) + refused([*range(200, 230), *range(261, 300, 2)]))
    states = {50.2: "serving", 110: "silent", 210: "down", 280: "failing", 350: "idle", 500: "unknown"}
    assert {at_s: found.state(T0 + at_s) for at_s in states} == states
    assert (found.downtime_s(), found.availability()) == pytest.approx((60, 1 - 60 / 409.5), rel=0.01)


def test_a_lane_that_refuses_everything_is_down_but_one_clients_wrong_key_is_no_outage(db):
    assert timeline(db, requests=refused(range(190))).availability() == pytest.approx(0, abs=0.001)
    rows = served([*range(50), *range(80, 130)], visitor="a") + refused(range(50, 80), 401, visitor="b")
    assert [state for state, *_ in told(timeline(in_memory(), requests=rows))] == [State.FAILING]


def test_one_models_outage_is_its_own_and_the_whole_targets_is_nobodys(db):
    rows = served([*range(200), *range(230, 300)], model="small")
    rows += served([*range(100), *range(130, 200), *range(230, 300)], model="big")
    rows += refused([*range(100, 130), *range(200, 230)], 429, model="big") + refused(
        range(200, 230), 502, model="small"
    )
    found = timeline(db, requests=rows)
    assert told(found) == [("down", "big", None, 100, 130), ("down", None, None, 200, 230)]
    assert [found.downtime_s(Scope((), model=model)) for model in ("small", "big")] == [30, 60]
    assert found.state(T0 + 110.2, Lane("small")) is State.SERVING


@pytest.mark.e2e
def test_a_long_prompt_is_no_hang_and_the_same_wait_for_a_short_one_is(db):
    def day(prompt_tokens):
        rows = served([*range(100), *range(161, 300)]) + held([101, 102, 103], 160)
        return rows + held([100], 160, prompt_tokens=prompt_tokens, visitor="ada")

    assert told(timeline(in_memory(), requests=day(1000))) == [("silent", None, None, 100, 160)]
    report = explain(db, requests=day(500_000))
    assert (spans(report), report["impact"]["availability"]) == (near(("long_prefill", 100, 160)), 1)
    assert [report["incidents"][0][key] for key in ("harm", "subject", "requests_affected")] == ["slow", "ada", 3]


def test_a_replica_that_pauses_again_and_again_is_one_incident(db):
    paused = {at_s for start_s in range(100, 180, 16) for at_s in range(start_s, start_s + 4)}
    rows = served(range(300), backend="a:1") + served(set(range(300)) - paused, backend="b:1")
    rows += [row for start_s in range(100, 180, 16) for row in held([start_s, start_s + 1], start_s + 4, backend="b:1")]
    [incident] = explain(db, requests=rows)["incidents"]
    assert (incident["cause"], incident["subject"], incident["requests_affected"]) == ("stall", "b:1", 10)
    assert "5 pauses" in incident["summary"]


@pytest.mark.e2e
def test_a_replica_that_was_never_healthy_is_down(db):
    def readings(replica, healthy):
        return [Sample(T0 + n, replica, healthy, output_tokens_total=n if healthy else None) for n in range(20)]

    report = explain(db, samples=readings("a:1", True) + readings("b:1", False))
    assert "b:1 was down all along" in report["incidents"][0]["summary"]
    assert explain(in_memory(), samples=readings("b:1", False))["incidents"][0]["harm"] == "outage"


def test_a_servers_log_that_reaches_further_leaves_availability_as_it_was(db):
    rows = served(range(70)) + refused(range(70, 100), 502)
    logged = [Sample(T0 + n, "vllm", running=1, interval_s=10, log_role="server") for n in range(-300, 60, 10)]
    with_log = timeline(db, requests=rows, samples=logged, events=[Event(T0 - 400, "vLLM", EventCode.SERVER_READY, "")])
    assert (
        with_log.availability() == timeline(in_memory(), requests=rows).availability() == pytest.approx(0.7, abs=0.01)
    )


def vllm_log(*lines):
    def reading(per_s, kv=5.1):
        rates = f"Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: {per_s} tokens/s"
        return f"Engine 000: {rates}, Running: 2 reqs, Waiting: 0 reqs, GPU KV cache usage: {kv}%"

    texts = [reading(*line) if isinstance(line, tuple) else line for line in [*[(70.0, 4.0)] * 6, *lines]]
    return "".join(f"INFO 10-05 09:{n // 6:02}:{n % 6}0 [loggers.py:1] {text}\n" for n, text in enumerate(texts))


STUCK = "No available shared memory broadcast block found in 60 seconds."


@pytest.mark.parametrize(
    ("lines", "down_s", "doubts"),
    [
        ([(0.0,)] * 7, 60, []),
        ([(0.0,), *[STUCK] * 6], 60, []),
        ([(0.0,), *["other talk"] * 8, "EngineCore encountered a fatal error"], 90, []),
        ([(0.0, kv) for kv in range(5, 12)] + [(70.0,)], None, []),
        ([(0.4,), (0.0,), (70.0,)], None, ["server_went_silent"]),
        (["vLLM API server version 1", *[STUCK] * 6], None, []),
    ],
    ids=["no tokens", "its own warning", "and then its death", "a long prompt", "a brief freeze", "a slow start"],
)
def test_a_hang_in_a_servers_own_log(load, lines, down_s, doubts):
    load.write("vllm.log", vllm_log(*lines))
    load("vllm.log")
    report = load.postmortem()
    assert (report["impact"]["downtime_s"], report["doubts"]) == (down_s, ["no_requests", *doubts])


@pytest.mark.e2e
@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from("sssrfh"), st.sampled_from("ab"), st.integers(1, 25)), min_size=1, max_size=10)
)
def test_no_request_is_counted_twice_and_no_lane_is_in_two_states(blocks):
    rows, at_s = [], 0
    for kind, model, length_s in blocks:
        seconds, at_s = range(at_s, at_s + length_s), at_s + length_s
        rows += {
            "s": served(seconds, model=model),
            "r": refused(seconds, 502, model=model),
            "f": served(seconds[::2], model=model) + refused(seconds[1::2], 500, model=model),
            "h": held(seconds, at_s, model=model),
        }[kind]
    found = timeline(in_memory(), requests=rows)
    assert sum(spell.failed for spell in found.spells) <= sum(row.outcome != "ok" for row in rows)
    assert sum(spell.held for spell in found.spells) <= sum(row.outcome == "ok" for row in rows)
    assert 0 <= found.availability() <= 1
    for first in found.outages:
        others = (spell for spell in found.outages if spell is not first and spell.lane.contains(first.lane))
        assert not any(spell.overlaps(first.start_s, first.end_s) for spell in others)


def test_a_model_that_refuses_its_only_client_is_down_and_a_misspelt_one_is_not(db):
    rows = served(range(400), model="small", visitor="a") + served(range(100), model="big", visitor="b")
    rows += refused(range(100, 130), model="big", visitor="b") + refused(range(200, 230), model="bgi", visitor="b")
    found = timeline(db, requests=rows)
    assert [spell[:2] for spell in told(found)] == [("down", "big"), ("failing", "bgi")]
    assert [bool(found.present(T0 + at_s).unserved) for at_s in (400, 500)] == [True, False]
