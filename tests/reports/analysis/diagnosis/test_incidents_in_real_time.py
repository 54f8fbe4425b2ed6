"""The deployments' incidents, staged from end to end. The proxy is a real nginx.

A test runs alone if its fault comes so early that a run which is slow to start would miss it.
"""

import contextlib
import threading
import time
import types
import urllib.request

import pytest

import tidegauge
from loadgen.sim.host import simulator
from support.findings import near, spans
from support.servers import nginx, post

pytestmark = pytest.mark.e2e


@contextlib.contextmanager
def staged(cli, program, fail_timeout_s=1, **options):
    """Gives the simulator's replicas, and the flags that load the proxy and scrape all behind it."""
    with simulator("gb10", speed=20, log_dir=cli.folder / "sim", **options) as sim:
        began_s = time.time()
        with nginx(program("nginx"), cli.folder, sim.replicas, fail_timeout_s) as port:
            scraped = (f"--replica {r} --node {n}" for r, n in zip(sim.replicas, sim.nodes, strict=True))
            flags = f"--target http://127.0.0.1:{port} {' '.join(scraped)} --name day"
            yield types.SimpleNamespace(replicas=sim.replicas, began_s=began_s, port=port, flags=flags)


def explained(cli, *logs, flags=""):
    if logs:
        tidegauge.import_files([cli.folder / log for log in logs], cli.store, into="day")
    report = cli.json(f"postmortem day {flags}")
    # Whether this machine kept up is beside the point here.
    report["findings"] = [finding for finding in report["findings"] if finding["code"] != "generator_limited"]
    return report


@pytest.mark.alone
def test_an_outage_then_502s_with_a_copy_healthy(cli, program):
    with staged(cli, program, 9, faults=["death@8s+3s"]) as sim:
        cli(f"run synthetic {sim.flags} --rate 8 --arrivals constant --duration 19s --output-tokens 20")
    report = explained(cli, "access.log", "error.log")
    expected = [("outage", 8, 18), ("proxy_lag", 11, 18), ("restart", 8, 11), ("restart", 8, 11)]
    assert spans(report, sim.began_s) == near(*expected)
    assert {finding["incident"] for finding in report["findings"]} == {1}


def test_a_batch_job_that_bypasses_the_proxy_and_a_monitor_that_scrapes_through_it(cli, program):
    def batch_job(until_s):
        while time.time() < until_s:
            post(int(sim.replicas[0].rpartition(":")[2]), b'{"messages": [], "max_tokens": 120}').read()

    with staged(cli, program) as sim:
        load = cli.start(f"run synthetic {sim.flags} --rate 3 --duration 19s --output-tokens 20")
        cli.journalled('"ts"', 20)
        began_s = time.time()
        for _ in range(8):
            threading.Thread(target=batch_job, args=(began_s + 13,)).start()
        while time.time() < began_s + 13:
            urllib.request.urlopen(f"http://127.0.0.1:{sim.port}/metrics").read()
            time.sleep(0.5)
        cli.finish(load)
    report = explained(cli, "access.log", flags="--html p.html")
    assert spans(report, began_s) == near(("bypass", 0, 13), ("imbalance", 0, 13), ("mixed_counters", 0, 13))
    assert [finding["incident"] for finding in report["findings"]] == [1, 1, 2]
    assert report["findings"][0]["subject"] == sim.replicas[0][7:]


@pytest.mark.alone
def test_a_watchdog_and_a_host_short_of_memory(cli, program):
    with staged(cli, program, faults=["restart-loop:0@7s+12s", "low-memory:1@4s+10s"]) as sim:
        cli(f"run synthetic {sim.flags} --rate 5 --duration 18s --output-tokens 20")
    report = explained(cli, "sim/journal.jsonl")
    # A restart cuts a reply only if one is open at that moment. Such a failure must be put down to the loop.
    cut = [finding for finding in report["findings"] if finding["code"] == "errors"]
    assert all(finding["incident"] == report["findings"][0]["incident"] for finding in cut)
    assert not cut or tidegauge.sql("SELECT 1 FROM requests WHERE outcome <> 'ok'", cli.store)
    found = [span for span in spans(report, sim.began_s) if span[0] != "errors"]
    assert [found[0], found[1][:2]] == near(("restart_loop", 7, 17), ("memory_pressure", 12.7))
    assert len(found) == 2
    assert "watchdog.service" in report["findings"][0]["remedy"]
    assert "disable --now" in report["findings"][0]["remedy"]


def test_a_gb10_whose_clock_sticks(cli):
    with simulator("gb10", speed=20, replicas=1, faults=["stuck-clock@22s+16s"]) as sim:
        flags = f"--target {sim.target} --replica {sim.replicas[0]} --gpu {sim.gpus[0]} --name day"
        report = cli.json(f"run synthetic {flags} --users 3 --duration 42s --output-tokens 200")
    assert report["joules_per_output_token"] > 0
    assert [(item["harm"], item["cause"]) for item in explained(cli)["incidents"]] == [("slow", "gpu_throttled")]


def test_a_proxy_that_holds_streams_back(cli, program):
    holds_back = "proxy_buffer_size 256k; proxy_buffers 4 256k; proxy_busy_buffers_size 512k;"
    with (
        simulator("gb10", speed=10) as sim,
        nginx(program("nginx"), cli.folder, sim.replicas, location=holds_back, version="1.0") as port,
    ):
        cli(f"run synthetic --target http://127.0.0.1:{port} --users 2 --requests 8 --output-tokens 60 --name day")
    assert [finding["code"] for finding in explained(cli)["findings"]] == ["buffering"]


@pytest.mark.alone
def test_an_fpga_rotation_as_visitors_saw_it_and_with_its_logs(cli):
    with simulator("fpga", faults=["rotation@6s+6s"], reply_chars=10, chars_per_s=200, log_dir=cli.folder) as sim:
        began_s = time.time()
        cli(f"run synthetic --target {sim.target} --users 1 --duration 16s --timeout 2 --name day")
    for logs, end_s in (((), 12), (("rotation.jsonl", "telemetry.jsonl"), 15)):
        report = explained(cli, *logs)
        rotation, outage, restart = spans(report, began_s)
        assert [rotation, outage] == near(("rotation", 6, end_s), ("outage", 6, 12))
        assert (restart[0], {finding["incident"] for finding in report["findings"]}) == ("restart", {1})
