"""The checks, on real captures and planted data."""

import heapq
import itertools
import math
from random import Random

import pytest

import tidegauge
from reports.analysis.diagnosis import postmortem, unknowns
from support.findings import explain, near, spans
from support.paths import CAPTURES
from support.rows import T0, plant, request
from telemetry.records import Cancellation, Event, FpgaSample, Sample
from telemetry.store.access import writing
from telemetry.units import iso


def explain_files(cli, *patterns):
    tidegauge.import_files([path for pattern in patterns for path in CAPTURES.glob(pattern)], cli.store)
    report = tidegauge.postmortem(store=cli.store)
    assert report == tidegauge.postmortem(store=cli.store)
    assert all(tidegauge.sql(finding["query"], cli.store) for finding in report["findings"])
    return report


@pytest.mark.e2e
def test_the_quick_restart_and_its_lag(cli):
    without_events = explain_files(cli, "nginx/quick-restart-*.log")
    assert "proxy_lag" in [item["code"] for item in without_events["not_checked"]]
    report = explain_files(cli, "nginx/quick-restart-*")
    assert spans(report, 1798172207.55) == near(("outage", 18, 51.1), ("proxy_lag", 21.7, 51.1), within_s=0.1)
    assert [finding["incident"] for finding in report["findings"]] == [1, 1]
    assert "fail_timeout" in report["findings"][1]["remedy"]


@pytest.mark.e2e
def test_a_long_trial_request_and_workers_without_a_zone(cli):
    long = explain_files(cli, "nginx/long-streams-*")
    assert spans(long, 1798171383.1) == near(("outage", 0, 41), ("proxy_lag", 31, 41))
    assert "trial request" in long["findings"][1]["inferred"]
    mixed = explain_files(cli, "nginx/four-workers-*")
    assert spans(mixed, 1798171383.1) == near(("outage", 0, 32), ("proxy_lag", 12, 39), ("errors", 34, 39))
    assert mixed["incidents"][0]["requests_affected"] == mixed["impact"]["failed_requests"]
    assert ({f["incident"] for f in mixed["findings"]}, "'zone'" in mixed["findings"][1]["remedy"]) == ({1}, True)


@pytest.mark.e2e
def test_the_fpga_servers_own_logs(cli):
    found = spans(explain_files(cli, "fpga/telemetry*"), 1798171337.8)
    assert [f[:2] for f in found] == near(("outage", 140), ("restart", 153), ("saturation", 65))
    rotations = [
        f for f in explain_files(cli, "fpga/telemetry*", "fpga/rotation*")["findings"] if f["code"] == "rotation"
    ]
    assert list(rotations[0]["evidence"]["phases_s"]) == ["board away", "chat server restart", "settling"]
    assert sum(rotation["evidence"]["failed_activation"] for rotation in rotations) == 1


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.e2e
def test_a_healthy_run_has_no_incident(db, seed):
    random, at_s, rows = Random(seed), 0.0, []
    gap_s = [
        lambda: random.expovariate(1 / 40),  # sparse
        lambda: random.expovariate(1 / 90 if random.random() < 0.02 else 5),  # bursty
        lambda: random.expovariate(20),  # busy
        lambda: 7200 if random.random() < 0.003 else random.expovariate(1),  # long silences
    ][seed % 4]
    median_ms, spread = random.choice([40, 900, 6000]), random.choice([0.3, 0.6, 1.0])
    for _ in range(3000):
        at_s += gap_s()
        latency_ms, failed = median_ms * random.lognormvariate(0, spread), random.random() < 0.01 * (seed % 3)
        streamed = {"ttft_ms": latency_ms / 8, "output_tokens": 50} if seed % 5 else {}
        rows.append(
            request(at_s, latency_ms, "http_error" if failed else "ok", visitor=str(random.randrange(9)), **streamed)
        )
    report = explain(db, requests=rows)
    assert spans(report) == []
    assert "outage" in [item["code"] for item in report["ruled_out"]]


def steady(skip=(), seconds=300, **fields):
    return [request(n / 2, **{"ttft_ms": 30} | fields) for n in range(2 * seconds) if n // 2 not in skip]


@pytest.mark.parametrize(
    ("during", "expected"),
    [
        (lambda n: request(n, 1, "http_error", http_status=503) if n != 130 else request(n), [("outage", 100, 160)]),
        (lambda n: request(n, 60_000, "timeout"), [("outage", 100, 160)]),
        (lambda n: request(n, (160.2 - n) * 1000, ttft_ms=(160.1 - n) * 1000), [("outage", 100, 160)]),
        (lambda n: request(n, (160.2 - n) * 1000), [("outage", 100, 160)]),
        (lambda n: request(n, 12_000, "cancelled", http_status=499), [("outage", 100, 160)]),
        (lambda n: request(n, None, "cancelled", http_status=499), [("outage", 100, 160)]),
        (lambda n: request(n, 12_000, "cancelled", error=Cancellation.ON_PURPOSE), [("outage", 100, 160)]),
        (lambda n: request(n, 12_000, "cancelled", error=Cancellation.ON_PURPOSE, ttft_ms=30), []),
        (lambda n: request(n, 30_000), []),
        (lambda n: request(n, 1, "http_error", http_status=404), [("outage", 100, 160)]),
    ],
    ids=[
        "errors and a stray success",
        "timeouts",
        "a freeze that thaws",
        "the same without first tokens",
        "clients that give up",
        "the same in a combined log",
        "recorded visitors who give up",
        "visitors who stop a reply",
        "long replies",
        "everybody refused",
    ],
)
def test_outages(db, during, expected):
    found = spans(explain(db, requests=steady(range(100, 160)) + [during(n) for n in range(100, 160)]))
    assert [finding for finding in found if finding[0] == "outage"] == near(*expected)


@pytest.mark.e2e
def test_an_outage_under_sparse_traffic_is_one_story(db):
    times = list(itertools.accumulate(Random(n).expovariate(1 / 90) for n in range(300)))
    rows = [request(t, 1, "http_error", http_status=502) if 100 <= n < 200 else request(t) for n, t in enumerate(times)]
    report = explain(db, requests=rows)
    assert spans(report) == near(("outage", times[100], times[199]), within_s=11)
    assert "not returned" not in report["findings"][0]["observed"]


@pytest.mark.e2e
def test_a_spell_of_frequent_errors_is_an_incident_and_no_outage(db):
    random = Random(3)
    rows = [request(n / 3, 9, "http_error" if 3000 < n < 6000 and random.random() < 0.4 else "ok") for n in range(9999)]
    assert spans(explain(db, requests=rows)) == near(("errors", 1000, 2000))


def test_one_visitors_long_replies_are_no_overload(db):
    others = [request(n * 5, 1500, visitor=str(n % 7)) for n in range(600)]
    assert spans(explain(db, requests=others + [request(1000 + 2 * n, 8000, visitor="x") for n in range(160)])) == []


def test_a_replica_that_stays_down_has_no_share_of_that_time(db):
    def reading(n, replica):
        up = {"healthy": True, "running": 1, "output_tokens_total": 100 * n}
        return Sample(T0 + n, replica, **up if replica == "a:1" or n <= 10 else {"healthy": False})

    report = explain(db, samples=[reading(n, replica) for n in range(41) for replica in ("a:1", "b:1")])
    assert [row["share"] for row in report["summary"]["replicas"]["each"]] == [0.8, 0.2]
    assert (spans(report), report["findings"][0]["evidence"]["came_back"]) == (near(("restart", 10, 40)), False)


def test_replicas_that_started_together_are_still_told_apart_behind_a_proxy(db):
    counts = ({"process_started_s": T0 + n % 2, "output_tokens_total": 50 * n + 9000 * (n % 2)} for n in range(1, 20))
    report = explain(db, samples=[Sample(T0 + n, "p:1", **fields) for n, fields in enumerate(counts)])
    assert [code for code, *_ in spans(report)] == ["mixed_counters"]


@pytest.mark.parametrize(("note", "lags"), [("B is healthy", True), ("waiting for B to become healthy", False)])
def test_only_a_note_of_recovery_starts_the_lag(db, note, lags):
    refused = [request(n, 1, "http_error", http_status=502, attempts="vllm") for n in range(100, 160)]
    report = explain(db, requests=steady(range(100, 160)) + refused, events=[Event(T0 + 110, "events", "note", note)])
    assert ("proxy_lag" in [code for code, *_ in spans(report)]) == lags


@pytest.mark.e2e
def test_a_long_queue_is_a_symptom_of_its_surge_and_no_outage(db):
    random, free_s, rows = Random(1), [0.0] * 4, []
    for at_s in sorted([*range(0, 3600, 10), *(1800 + n / 20 for n in range(100))]):
        began_s, took_s = max(at_s, heapq.heappop(free_s)), random.uniform(14, 26)
        heapq.heappush(free_s, began_s + took_s)
        rows.append(request(at_s, (began_s - at_s + took_s) * 1000, ttft_ms=(began_s - at_s) * 1000 + 300))
    found = [finding[:2] for finding in spans(explain(db, requests=rows))]
    assert found == near(("traffic_surge", 1800), ("saturation", 1800))


def test_refusals_while_old_replies_drain_are_an_outage_and_two_are_no_lag(db):
    down = {*range(100, 106), *range(126, 132)}
    refused = [request(n / 2, 1, "http_error", http_status=502) for n in range(600) if n // 2 in down]
    found = spans(explain(db, requests=steady(down, latency_ms=8000) + refused))
    assert sorted(found) == near(("outage", 100, 106), ("outage", 126, 132))


def test_a_dead_board_between_typists_a_stopped_server_and_an_unfinished_rotation(db):
    def second(n):
        jobs = n if n < 100 else 100 + (n - 100) // 20 if n < 600 else n - 600
        return FpgaSample(T0 + n, "log", inferences_total=jobs, answered_total=min(n, 100) if n < 600 else jobs)

    samples, switch = map(second, (*range(400), *range(600, 900))), Event(T0 + 700, "rotation", "switch_start", "")
    found = spans(explain(db, run={"protocol": "fpga"}, fpga_samples=list(samples), events=[switch]))
    assert sorted(found) == near(
        ("outage", 119, 380), ("outage", 399, 600), ("restart", 399, 600), ("rotation", 700, 899)
    )


@pytest.mark.parametrize(
    ("unit", "hosts", "ending", "codes"),
    [
        ("vllm.service", "aaa", "unit_failed", ["restart_loop"]),
        ("vllm.service", "abc", "unit_started", ["restart"] * 3),
        ("user@1000.service", "aaa", "unit_started", []),
    ],
    ids=["a crash loop", "a rolling restart", "logins"],
)
def test_units(db, unit, hosts, ending, codes):
    steps = [
        (60 * n + at_s, host, code) for n, host in enumerate(hosts) for at_s, code in ((0, "unit_exited"), (9, ending))
    ]
    events = [Event(T0 + at_s, f"systemd {host}", code, "", unit) for at_s, host, code in steps]
    assert [code for code, *_ in spans(explain(db, events=events))] == codes


@pytest.mark.e2e
def test_saturation_names_who_brought_the_load_and_clears_the_heaviest_burst(db):
    crowd = [request(1000 + n / 10, 3000, ttft_ms=2500, visitor="batch" if n % 3 else f"v{n}") for n in range(300)]
    enthusiast = [request(100 + n / 2, ttft_ms=30, visitor="enthusiast") for n in range(400)]
    report = explain(db, requests=steady(range(1000, 1030), 1500) + crowd + enthusiast)
    assert spans(report) == near(("noisy_client", 1000, 1033), ("saturation", 1000, 1033))
    assert [finding["subject"] for finding in report["findings"]] == ["batch", "batch"]
    assert "(enthusiast, from 04:28:20) was not the cause" in report["findings"][1]["inferred"]


def test_past_knee_and_kv_pressure(db):
    samples, tokens = [], 0
    for n in range(120):
        crowded = 60 <= n < 100
        tokens += (87 if crowded else 113) + round(5 * math.sin(n))
        gauges = {"running": 16 if crowded else 8, "waiting": 0, "kv_used_share": 0.99 if 70 <= n < 90 else 0.5}
        samples.append(Sample(T0 + n, "a:1", output_tokens_total=tokens, **gauges))
    report = explain(db, samples=samples)
    assert spans(report) == near(("past_knee", 60, 100), ("kv_pressure", 70, 90))


def test_a_check_that_crashes_is_never_ruled_out(db, monkeypatch):
    monkeypatch.setattr(postmortem, "harms_of_the_timeline", lambda context: 1 / 0)
    report = explain(db, requests=steady())
    assert "outage" not in [item["code"] for item in report["ruled_out"]]
    assert "ZeroDivisionError" in next(item["needs"] for item in report["not_checked"] if item["code"] == "outage")
    assert report["impact"]["availability"] is None


@pytest.mark.parametrize("step", ["_of_harms", "_left_open"])
def test_a_crash_while_ruling_causes_out_is_not_quiet(db, monkeypatch, step):
    monkeypatch.setattr(unknowns, step, lambda *_: 1 / 0)
    report = explain(db, requests=steady())
    assert (report["quiet"], report["doubts"]) == (False, ["check_crashed"])
    assert "outage" not in [item["code"] for item in report["ruled_out"]]


@pytest.mark.e2e
def test_a_span_across_runs_and_thresholds(cli):
    with writing(cli.store) as db:
        plant(db, "a", requests=steady(range(100, 106)))
        plant(db, "b", requests=[request(n, 1, "connect_error") for n in range(100, 106)])
    assert "It was quiet" in cli("postmortem a").out
    assert spans(cli.json(f"postmortem --since {iso(T0)}")) == near(("outage", 100, 106))
    assert spans(cli.json(f"postmortem --since {iso(T0)} --threshold outage_s=30")) == near(("errors", 100, 105))
    assert "Did you mean 'outage_s'" in cli.error("postmortem --threshold outage=3")
