"""Alerts from the real commands, to a listener on loopback."""

import contextlib
import http.client
import itertools
import json
import resource
import threading
import time
from datetime import datetime

import pytest

from dashboards.site.live_runs import LiveRuns
from dashboards.site.metrics import LiveMetrics
from loadgen.sim.host import simulator
from support.processes import children, wait_for
from support.servers import HELLO, free_port, post, recorder, scripted, stop, webhook

pytestmark = pytest.mark.e2e
STREAMED = json.dumps({"messages": [], "stream": True}).encode()


@contextlib.contextmanager
def asking(port, users=4):
    """Gives how long each reply took."""
    stopping, took_s = threading.Event(), []

    def ask():
        while not stopping.wait(0.2):
            began_s = time.monotonic()
            with contextlib.suppress(OSError), post(port, STREAMED) as reply:
                reply.read()
                took_s.append(time.monotonic() - began_s)

    threads = [threading.Thread(target=ask) for _ in range(users)]
    for thread in threads:
        thread.start()
    try:
        yield took_s
    finally:
        stopping.set()
        for thread in threads:
            thread.join()


def test_watch_announces_an_outage_and_the_metrics_page_shows_it(cli):
    with webhook() as hook, simulator("gb10", faults=["death@15s+13s"]) as sim:
        replicas, metrics = " ".join(f"--replica {url}" for url in sim.replicas), LiveMetrics(LiveRuns(cli.store))
        watch = cli.start(f"watch --json {replicas} --webhook-env HOOK", env={"HOOK": f"{hook.url}/secret"})
        wait_for(lambda: hook.heard, 60)
        wait_for(
            lambda: 'name="",run_id="' in (page := metrics.page().decode()) and _values(page, "open_incidents") == [1]
        )
        assert _values(metrics.page().decode(), "replica_up") == [0, 0]
        wait_for(lambda: len(hook.heard) > 1, 60)
        wait_for(lambda: _values(metrics.page().decode(), "open_incidents") == [0])
        report = stop(cli, watch)
    firing, resolved = (message["body"] for message in hook.heard)
    assert (firing["state"], resolved["state"], firing["start"]) == ("firing", "resolved", resolved["start"])
    assert hook.heard[0]["at_s"] - datetime.fromisoformat(firing["start"]).timestamp() < 15
    assert cli.json("postmortem")["incidents"][0]["summary"] in resolved["text"]
    assert "0 of 2 replicas up" in watch.err and "FIRING on" in watch.err and "secret" not in watch.err
    assert report["run"]["server"]["version"] == "simulated"


def _values(page, name):
    return [float(line.split()[-1]) for line in page.splitlines() if line.startswith(f"tidegauge_{name}{{")]


def test_record_announces_a_freeze_while_it_lasts_and_a_stuck_webhook_delays_nobody(cli):
    flowing = threading.Event()
    flowing.set()
    with webhook(delay_s=8) as hook, scripted(lambda handler: (flowing.wait(), handler.stream([HELLO]))) as server:
        process, port = recorder(cli, server.url, "--webhook-env HOOK", env={"HOOK": hook.url})
        with asking(port) as took_s:
            wait_for(lambda: len(took_s) > 100)
            flowing.clear()
            try:
                wait_for(lambda: hook.heard, 19)
            finally:
                flowing.set()
            served = len(took_s)
            wait_for(lambda: len(took_s) > served + 30, 7)
            wait_for(lambda: len(hook.heard) > 1)
        stop(cli, process)
    assert [(m["body"]["state"], m["body"]["cause"]) for m in hook.heard] == [
        ("firing", "outage"),
        ("resolved", "outage"),
    ]
    assert "4 in flight (4 silent)" in process.err


def test_an_slo_gives_the_recorder_a_verdict(cli):
    with scripted(lambda handler: handler.answer(500, b"{}")) as server:
        process, port = recorder(cli, server.url, "--slo errors<1%")
        post(port).close()
        assert stop(cli, process, status=1)["slos"][0]["verdict"] == "fail"


def test_a_watched_simulator_is_labelled_while_the_run_is_live(cli, gb10):
    process = cli.start(f"watch --replica {gb10.replicas[0]} --duration 60s")
    cli.journalled('"simulated":true')
    assert process.poll() is None


def states(hook):
    return [(message["body"]["state"], message["body"]["cause"]) for message in hook.heard]


def test_a_monitor_that_dies_is_started_again_and_the_webhook_is_told(cli):
    status = [200]
    with (
        webhook() as hook,
        scripted(lambda h: h.stream([HELLO]) if status == [200] else h.answer(503, b"{}")) as server,
    ):
        process, port = recorder(cli, server.url, "--webhook-env HOOK", env={"HOOK": hook.url})
        with asking(port) as took_s:
            wait_for(lambda: len(took_s) > 50)
            next(child for name, child in children(process).items() if "alerting" in name).kill()
            wait_for(lambda: len(hook.heard) == 2)
            status[0] = 503
            wait_for(lambda: len(hook.heard) == 3)
        stop(cli, process)
    assert states(hook)[:2] == [("firing", "alerts_stopped"), ("resolved", "alerts_stopped")]
    assert states(hook)[2] in [("firing", "outage"), ("firing", "errors")]


def test_an_alert_that_is_open_at_a_restart_is_not_sent_twice_and_is_resolved_by_the_successor(cli):
    status = [200]
    with (
        webhook() as hook,
        scripted(lambda h: h.stream([HELLO]) if status == [200] else h.answer(503, b"{}")) as server,
    ):
        flags, env = "--name production --webhook-env HOOK", {"HOOK": hook.url}
        first, port = recorder(cli, server.url, flags, env=env)
        with asking(port) as took_s:
            wait_for(lambda: len(took_s) > 50)
            status[0] = 503
            wait_for(lambda: hook.heard)
            second = cli.start(f"record --target {server.url} --port {port} --json {flags}", env=env)
            cli.finish(first)
            time.sleep(5)  # for the successor's monitor to see the failures too
            status[0] = 200
            wait_for(lambda: "resolved" in dict(states(hook)), 90)
        stop(cli, second)
    firing, resolved = (message["body"] for message in hook.heard)
    assert (firing["state"], resolved["alert"], resolved["start"]) == ("firing", firing["alert"], firing["start"])


def test_a_recording_that_loses_rows_to_a_full_disk_tells_the_webhook_and_never_passes(cli):
    with webhook() as hook, scripted() as server:
        process, port = recorder(cli, server.url, "--slo errors<5% --webhook-env HOOK", env={"HOOK": hook.url})
        for _ in range(100):
            post(port).read()
        cli.journalled('"ok"', 100)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
        for _ in range(500):
            assert post(port).read() == HELLO
        wait_for(lambda: hook.heard)
        stop(cli, process, status=3)
    assert states(hook)[0] == ("firing", "records_lost")
    assert cli.json("report --slo errors<5%", status=3)["verdict"] == "unknown"
    assert cli.json("postmortem")["doubts"] and "It was quiet" not in cli("postmortem").out


def test_watch_tells_of_a_replica_that_is_down_when_it_starts(cli, gb10):
    with webhook() as hook:
        flags = f"--replica {gb10.replicas[0]} --replica http://127.0.0.1:{free_port()} --webhook-env HOOK"
        watch = cli.start(f"watch --json {flags}", env={"HOOK": hook.url})
        wait_for(lambda: hook.heard)
        stop(cli, watch)
    assert "was down all along" in hook.heard[0]["body"]["text"]


def test_the_status_line_counts_the_clients_that_gave_up_as_its_slo_does(cli):
    with scripted(lambda handler: handler.server.closing.wait(9)) as server:
        process, port = recorder(cli, server.url, "--slo errors<1%")
        server.script, hang = lambda handler: handler.stream([HELLO]), server.script
        post(port, STREAMED).read()
        server.script = hang
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as client:
            client.request("POST", "/v1/chat/completions", STREAMED)
            time.sleep(3)
        assert any("1 errors" in line for line in itertools.islice(process.stderr, 5))
        stop(cli, process, status=1)
