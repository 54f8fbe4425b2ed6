"""The deployments' incidents at their real lengths, staged on the simulators' engines."""

import json

import pytest

from loadgen.sim.fpga_meter import Meter
from perfmodel.scheduler.fpga import VisitorQueue
from support.findings import explain, near, spans
from support.rows import T0
from support.virtual import Client, Clock, Cluster
from telemetry.records import Event, EventCode

pytestmark = pytest.mark.e2e


def day(db, clock, cluster, seconds, events=()):
    """A request a second through the proxy, for that long."""
    client = Client(clock, cluster)
    clock.every(1, client.send, 0.3, seconds)
    clock.run_until(seconds + 5)
    batch = client.take_batch()
    tables = {"requests": batch.requests, "ticks": batch.ticks, "samples": cluster.samples, "events": list(events)}
    return explain(db, run={"source": "run", "protocol": "openai"}, **tables)


def test_half_an_hour_with_no_fault(db):
    report = day(db, clock := Clock(), Cluster(clock), 1800)
    assert (spans(report), report["summary"]["outcomes"]) == ([], {"ok": 1800})


def test_one_copy_restarts_for_five_minutes_and_the_other_carries_the_load(db):
    cluster = Cluster(clock := Clock())
    cluster.a.die(300, 300)
    report = day(db, clock, cluster, 900)
    assert spans(report) == near(("restart", 300, 600))
    assert (report["findings"][0]["subject"], report["findings"][0]["evidence"]["others_carried_load"]) == (
        "a:8000",
        True,
    )


def test_both_copies_are_back_in_five_seconds_and_the_proxy_refuses_for_thirty(db):
    cluster = Cluster(clock := Clock(), fail_timeout_s=30)
    for replica in (cluster.a, cluster.b):
        replica.die(300, 5)
    report = day(db, clock, cluster, 600)
    expected = [("outage", 300, 334), ("proxy_lag", 305, 334), ("restart", 300, 305), ("restart", 300, 305)]
    assert spans(report) == near(*expected)
    assert {finding["incident"] for finding in report["findings"]} == {1}


def test_a_batch_job_that_bypasses_the_proxy_for_ten_minutes(db):
    cluster = Cluster(clock := Clock())
    batch_job = Client(clock, cluster.a)

    def keep_asking():
        if clock.now_s < 900:
            batch_job.send(output_tokens=100, then=keep_asking)

    for _ in range(10):
        clock.at(300, keep_asking)
    report = day(db, clock, cluster, 1200)
    assert spans(report) == near(("bypass", 300, 900), ("imbalance", 300, 900), within_s=15)
    assert report["findings"][0]["subject"] == "a:8000"


def test_a_watchdog_that_stops_a_copy_every_five_minutes(db):
    cluster, events = Cluster(clock := Clock()), []
    for at_s in (201.5, 501.5, 801.5):
        cluster.b.die(at_s, 120)
        events.append(Event(T0 + at_s - 1, "systemd b", EventCode.UNIT_STARTED, "", "watchdog.service"))
        events.append(Event(T0 + at_s, "systemd b", EventCode.UNIT_STOPPED, "", "vllm.service"))
    report = day(db, clock, cluster, 1100, events)
    cut_streams = [("errors", at_s, at_s + 1) for at_s in (201, 501, 801)]
    assert spans(report) == near(("restart_loop", 201, 921), *cut_streams)
    assert [incident["requests_affected"] for incident in report["incidents"]] == [report["impact"]["failed_requests"]]
    assert "'systemctl disable --now' on watchdog.service" in report["findings"][0]["remedy"]


def test_an_fpga_board_that_stops_answering_as_its_own_log_shows_it(cli):
    clock, scheduler, meter, lines = Clock(), VisitorQueue(), Meter(T0, 21_300), []

    def dispatch():
        for work in scheduler.take_batch(clock.now_s):
            meter.total["inferences"] += 1
            if not 400 <= clock.now_s < 580:
                meter.answered((clock.now_s - work.ready_s) * 1000, 100)

    clock.every(0.5, lambda: scheduler.enter("visitor", "hello", clock.now_s), 0.1)
    clock.every(0.25, dispatch)
    clock.every(1, lambda: lines.append(meter.tick(T0 + clock.now_s, 1, 0, 0)[0]), 1)
    clock.run_until(900)
    (cli.folder / "telemetry.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    cli("import telemetry.jsonl")
    assert spans(cli.json("postmortem")) == near(("outage", 400, 580))
