"""Causes that look alike, told apart on servers with a few slots each and a queue."""

import pytest

from support.findings import explain
from support.rows import T0, plant, request
from support.served import END_S, START_S, A, B, served
from telemetry.records import FpgaSample, Sample
from telemetry.store.access import writing
from telemetry.units import iso


def crowd(visitor):
    return [(START_S + n / 5, visitor(n)) for n in range(5 * (END_S - START_S))]


FAULTS = {
    "all slower": ({"change": lambda job, _: {"slower": 2.5}}, "slow", "slowdown", None, "at the same load"),
    "one slower": (
        {"change": lambda job, _: {"slower": 2.5 if job["replica"] == B else 1}},
        *("slow", "slowdown", B, f"{A} was normal"),
    ),
    "a creep": (
        {"change": lambda job, _: {"slower": 4 ** ((job["at_s"] - START_S) / (END_S - START_S))}},
        *("slow", "slowdown", None, "grew steadily"),
    ),
    "a surge": ({"extra": crowd(lambda n: f"v{n % 30}")}, "slow", "traffic_surge", None, "requests rose"),
    "one client": ({"extra": crowd(lambda n: "batch")}, "slow", "noisy_client", "batch", "one client, batch,"),
    "longer prompts": (
        {"change": lambda job, _: {"prompt": 3 * job["prompt"]}},
        *("slow", "heavier_requests", None, "prompts grew"),
    ),
    "a lost cache": ({"change": lambda job, _: {"cached": 0}}, "slow", "cache_loss", None, "to 0%"),
    "a frozen replica": (
        {"change": lambda job, _: {"held_until_s": START_S + 25 if job["replica"] == B else 0}},
        *("stall", "stall", B, "stalled while the others served"),
    ),
    "one replica's errors": (
        {"change": lambda job, random: {"status": 500 if job["replica"] == A and random.random() < 0.5 else 200}},
        *("errors", "errors", A, f"nearly all were on {A}"),
    ),
    "a rate limit": (
        {"change": lambda job, random: {"status": 429 if random.random() < 0.2 else 200}},
        *("errors", "errors", None, "the proxy refused them at once with HTTP 429"),
    ),
    "a size limit": (
        {"change": lambda job, _: {"status": 400 if job["prompt"] > 1300 else 200}},
        *("errors", "errors", None, "too large"),
    ),
    "a proxy's timeout": (
        {"change": lambda job, _: {"status": 504 if job["output"] > 90 else 200, "after_ms": 1500}},
        *("errors", "errors", None, "the proxy timed them out after 1.5 s"),
    ),
}


@pytest.mark.parametrize(("fault", "harm", "cause", "subject", "words"), FAULTS.values(), ids=FAULTS)
@pytest.mark.e2e
def test_each_fault_is_one_incident_with_its_cause(db, fault, harm, cause, subject, words):
    (incident,) = explain(db, requests=served(**fault))["incidents"]
    assert (incident["harm"], incident["cause"], incident["subject"]) == (harm, cause, subject)
    assert words in incident["summary"]
    assert iso(T0 + START_S - 10) < incident["start"] < iso(T0 + (START_S + END_S) / 2)


@pytest.mark.parametrize("change", [lambda job, _: None, lambda job, _: {"output": 2 * job["output"]}])
def test_no_fault_and_long_replies_that_delay_nobody_are_no_incident(db, change):
    assert explain(db, requests=served(change))["incidents"] == []


@pytest.mark.parametrize(("crowd_after_s", "cause"), [(0, "traffic_surge"), (10, "outage")])
@pytest.mark.e2e
def test_a_crowd_is_the_cause_of_timeouts_only_if_it_came_before_they_ran_out(db, crowd_after_s, cause):
    rows = [row for row in served() if not START_S <= row.sent_at - T0 < END_S]
    usual = [(at_s, f"v{at_s % 30}") for at_s in range(START_S, END_S)]
    added = [(at_s, who) for at_s, who in crowd(lambda n: f"v{n % 30}") if at_s >= START_S + crowd_after_s]
    rows += [request(at_s + n / 1e4, 10_000, "timeout", visitor=who) for n, (at_s, who) in enumerate(usual + added)]
    assert [(i["harm"], i["cause"]) for i in explain(db, requests=rows)["incidents"]] == [("outage", cause)]


@pytest.mark.parametrize(("slow_ms", "causes"), [(120, ["slowdown"]), (70, [])])
@pytest.mark.e2e
def test_a_small_delay_counts_if_very_many_have_it_and_a_tiny_one_does_not(db, slow_ms, causes):
    rows = [request(n / 10, slow_ms if 2000 <= n < 2600 else 30, output_tokens=5) for n in range(6000)]
    assert [incident["cause"] for incident in explain(db, requests=rows)["incidents"]] == causes


@pytest.mark.e2e
def test_a_queue_that_keeps_emptying_is_one_spell(db):
    usual = [request(n / 10, 200, visitor=f"v{n % 30}") for n in range(3000)]
    added = [request(100.05 + n / 30, 200, visitor=f"v{n % 30}") for n in range(900)]
    for row in usual + added:
        row.latency_ms *= 4 if 100 <= row.sent_at - T0 < 130 and (row.sent_at - T0) % 5 < 3.5 else 1
    (incident,) = explain(db, requests=usual + added)["incidents"]
    assert (incident["harm"], incident["cause"]) == ("slow", "traffic_surge")


def test_a_few_failures_in_sparse_traffic_are_no_outage(db):
    rows = [
        request(n * 120, 5, "http_error", http_status=500) if 50 <= n < 54 else request(n * 120) for n in range(200)
    ]
    assert [incident["harm"] for incident in explain(db, requests=rows)["incidents"]] == ["errors"]


def test_a_run_that_fails_often_from_start_to_end_is_one_incident(db):
    rows = [request(n, 5, "http_error", http_status=500) if n % 5 == 0 else request(n) for n in range(1200)]
    assert [(i["cause"], i["requests_affected"]) for i in explain(db, requests=rows)["incidents"]] == [("errors", 240)]


@pytest.mark.parametrize(("model", "cause"), [("other", "rotation"), ("same", "restart")])
def test_a_restart_is_a_rotation_if_the_models_name_changed(db, model, cause):
    def second(n):
        up_s = n if n < 100 else n - 120
        counts = {"inferences_total": 5 * up_s, "answered_total": 5 * up_s}
        return FpgaSample(T0 + n, "stats", uptime_s=up_s, model="same" if n < 100 else model, **counts)

    rows = [request(n, 1, "connect_error") if 100 <= n < 120 else request(n) for n in range(200)]
    samples = [second(n) for n in range(200) if not 100 <= n < 120]
    report = explain(db, run={"protocol": "fpga"}, requests=rows, fpga_samples=samples)
    assert [(incident["harm"], incident["cause"]) for incident in report["incidents"]] == [("outage", cause)]


@pytest.mark.e2e
def test_a_span_keeps_the_requests_and_the_restart_that_began_before_it(cli):
    def reading(n):
        started_s, up_s = (0, n) if n < 100 else (160, n - 160)
        counts = {"process_started_s": T0 + started_s, "output_tokens_total": 9 * up_s}
        return Sample(T0 + n, A, **{"healthy": False} if 100 <= n < 160 else {"healthy": True, **counts})

    with writing(cli.store) as db:
        hung = [request(100 + n, 70_000, "timeout") for n in range(7)]
        plant(
            db,
            requests=[request(n) for n in range(300) if not 100 <= n < 160] + hung,
            samples=[reading(n) for n in range(300)],
        )
    report = cli.json(f"postmortem --since {iso(T0 + 140)} --until {iso(T0 + 165)}")
    assert report["summary"]["peak_in_flight"] >= 7
    restart = next(finding for finding in report["findings"] if finding["code"] == "restart")
    assert restart["duration_s"] == pytest.approx(60, abs=1)
