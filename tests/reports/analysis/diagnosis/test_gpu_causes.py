"""A held-down clock and a neighbour on the GPU, and what only looks like them."""

import pytest

from support.findings import explain, near, spans
from support.rows import T0
from support.served import END_S, START_S, served
from telemetry.records import GpuProcess, GpuSample, Throttle

GB10 = {"name": "NVIDIA GB10", "clock_mhz": 2400, "power_w": 90, "busy_share": 0.96, "throttle_reasons": 0}
H100 = GB10 | {"name": "NVIDIA H100", "clock_mhz": 1980, "memory_total_bytes": 8e10}


def gpu(usual, during, span_s=(START_S, END_S)):
    fields = (usual | (during if span_s[0] <= at_s < span_s[1] else {}) for at_s in range(900))
    return [GpuSample(T0 + at_s, "box", 0, span_s=1, **values) for at_s, values in enumerate(fields)]


def process(pid, name, start_s=0, end_s=900):
    return [GpuProcess(T0 + at_s, "box", pid, name, 0, 1e9 / pid) for at_s in range(start_s, end_s, 2)]


def slower():
    return served(lambda job, _: {"slower": 2.5})


HELD = {
    "stuck": (GB10, {"clock_mhz": 799, "power_w": 19.5}, "mains"),
    "hot": (H100, {"clock_mhz": 1400, "temperature_c": 88, "throttle_reasons": Throttle.SOFTWARE_THERMAL}, "more air"),
    "short of power": (H100, {"clock_mhz": 1100, "throttle_reasons": Throttle.POWER_CAP}, "power"),
}


@pytest.mark.parametrize(("usual", "during", "words"), HELD.values(), ids=HELD)
@pytest.mark.e2e
def test_a_slowdown_with_a_low_clock_is_throttling(db, usual, during, words):
    report = explain(db, requests=slower(), gpu_samples=gpu(usual, during))
    assert [(incident["harm"], incident["cause"]) for incident in report["incidents"]] == [("slow", "gpu_throttled")]
    (finding,) = [finding for finding in report["findings"] if finding["code"] == "gpu_throttled"]
    assert words in finding["observed"] + finding["remedy"]


@pytest.mark.e2e
def test_a_gb10_that_was_stuck_from_the_first_reading_is_not_quiet(db):
    report = explain(db, requests=served(), gpu_samples=gpu(GB10 | {"clock_mhz": 799}, {}))
    assert spans(report) == near(("gpu_throttled", 0, 900))
    assert not report["quiet"]


HEALTHY = {
    "an idle GPU slows its clock": (GB10, {"clock_mhz": 208, "busy_share": 0, "throttle_reasons": Throttle.IDLE}),
    "a full load sits at the power cap": (H100, {"clock_mhz": 1700, "throttle_reasons": Throttle.POWER_CAP}),
    "an owner's cap": (GB10 | {"clock_mhz": 2000}, {}),
    "a card that is slow by design": (H100 | {"name": "Tesla T4", "clock_mhz": 1100}, {}),
}


@pytest.mark.parametrize(("usual", "during"), HEALTHY.values(), ids=HEALTHY)
def test_what_healthy_gpus_do_is_not_throttling(db, usual, during):
    assert spans(explain(db, requests=served(), gpu_samples=gpu(usual, during))) == []


NEIGHBOURS = {
    "a visitor": (process(2, "python3", START_S, END_S), {"power_w": 200}, "gpu_contention"),
    "a resident that wakes": (process(2, "python3"), {"power_w": 200}, "gpu_contention"),
    "a resident that sleeps": (process(2, "Xorg"), {}, "slowdown"),
    "a visitor at another time": (process(2, "python3", 20, 100), {}, "slowdown"),
    "the server's own worker": (process(2, "VLLM::Worker"), {"power_w": 200}, "slowdown"),
}


@pytest.mark.parametrize(("other", "during", "cause"), NEIGHBOURS.values(), ids=NEIGHBOURS)
@pytest.mark.e2e
def test_who_is_blamed_for_a_slowdown(db, other, during, cause):
    tables = {"gpu_samples": gpu(H100, during), "gpu_processes": process(1, "VLLM::EngineCore") + other}
    assert [incident["cause"] for incident in explain(db, requests=slower(), **tables)["incidents"]] == [cause]


def test_a_visitor_that_delays_nobody_is_no_incident(db):
    processes = process(1, "VLLM::EngineCore") + process(2, "python3", START_S, END_S)
    assert spans(explain(db, requests=served(), gpu_samples=gpu(H100, {"power_w": 200}), gpu_processes=processes)) == []


@pytest.mark.e2e
def test_a_slowdown_that_a_neighbour_explains_is_its_symptom_and_counts_in_the_impact(db):
    processes = process(1, "VLLM::EngineCore") + process(2, "python3", START_S, END_S)
    requests = served(lambda job, _: {"slower": 2.1})
    report = explain(db, requests=requests, gpu_samples=gpu(H100, {"power_w": 200}), gpu_processes=processes)
    assert [finding["code"] for finding in report["findings"]] == ["gpu_contention", "slowdown"]
    assert report["impact"]["slow_requests"] == pytest.approx(END_S - START_S, rel=0.2)
    assert report["impact"]["visitors_affected"] >= 28
