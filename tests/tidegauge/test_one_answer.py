"""Each kind of fault is staged once, and everything that judges it must say the same.

One server is faulted while `run` loads it through `record`, and while a ceiling loads it directly.
"""

import itertools
import json
import re
import threading
import time
from datetime import datetime

import pytest

from dashboards.alarms import alarms
from dashboards.site.live_runs import LiveRuns
from support.processes import wait_for
from support.servers import HELLO, event, recorder, scripted, stop, webhook

pytestmark = [pytest.mark.e2e, pytest.mark.alone]
USERS, LASTING_S = 4, 13
REPLY = [event({"content": "a"})] * 4 + [HELLO]


class Fault:
    def __init__(self, kind):
        self.kind, self.is_well = kind, threading.Event()
        self.is_well.set()

    def answer(self, handler):
        if self.kind == "refusals" and not self.is_well.is_set():
            return handler.answer(503, b"{}")
        self.is_well.wait()
        return handler.stream(REPLY, 0.05)


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(("kind", "state"), [("freeze", "silent"), ("refusals", "down")])
def test_every_reader_gives_the_same_state_times_and_counts(cli, kind, state):
    fault = Fault(kind)
    with webhook() as hook, scripted(fault.answer) as server:
        load = f"synthetic --users {USERS} --json"
        cli(f"run {load} --target {server.url} --duration 3s --name before")
        record, port = recorder(cli, server.url, "--name recorded --webhook-env HOOK", env={"HOOK": hook.url})
        run = cli.start(f"run {load} --target http://127.0.0.1:{port} --duration 5m --name during")
        ceiling = cli.start(f"ceiling synthetic --target {server.url} --steps {USERS} --step-duration 5m --json")
        wait_for(lambda: len({seen["peer"] for seen in server.seen}) >= 3 * USERS and len(server.seen) > 200)

        fault.is_well.clear()
        began_s = time.time()
        try:
            wait_for(lambda: hook.heard)
            time.sleep(max(0, began_s + LASTING_S - 3 - time.time()))
            with LiveRuns(cli.store).now() as live:
                banners = {stats.run.name: [alarm.text for alarm in alarms(stats)] for stats in live.values()}
            reports = [cli.json("report", name) for name in ("during", "recorded")]
            time.sleep(max(0, began_s + LASTING_S - time.time()))
        finally:
            fault.is_well.set()
        ended_s = time.time()
        wait_for(lambda: len(hook.heard) > 1)
        stop(cli, run)
        stop(cli, record)
        [step] = json.loads(cli.finish(ceiling, status=(1, 3)).out)["steps"]

    mortems = [cli.json("postmortem", name) for name in ("during", "recorded")]
    incidents = [incident for mortem in mortems for incident in mortem["incidents"]]
    (cli.folder / "n.toml").write_text('traffic_slo = ["latency.p50<1m"]\n')
    [night] = json.loads(cli.here("nightly n.toml --json", status=(0, 1)).out)["results"]
    changes = {change["metric"]: change for change in cli.json("compare before during", status=1)["metrics"]}
    firing, resolved = (message["body"] for message in hook.heard)

    now = [spell for report in reports for spell in report["now"]]
    assert [spell["state"] for spell in now] == [state] * 2
    assert [incident["harm"] for incident in incidents] == [firing["harm"], *night["harms"]] == ["outage"] * 2
    assert all(banners[name][0].startswith("Nothing is being answered") for name in ("during", "recorded"))
    assert "Nothing is being answered" in run.err and "FIRING: outage" in record.err
    assert (step["verdict"], step["why"]) == ("fail", "requests hung" if kind == "freeze" else "sustained errors")

    starts_s = [seconds(told["start"]) for told in (*now, *incidents, firing)]
    assert starts_s == pytest.approx([began_s] * 5, abs=1)
    downtimes_s = [changes["downtime_s"]["b"], *(mortem["impact"]["downtime_s"] for mortem in mortems)]
    assert downtimes_s == pytest.approx([ended_s - began_s] * 3, abs=1) and downtimes_s[0] == downtimes_s[1]

    assert incidents[1]["summary"] in resolved["text"] and night["summaries"] == [incidents[1]["summary"]]
    failed = [mortem["summary"]["failed"] for mortem in mortems]
    affected = [incident["requests_affected"] for incident in incidents]
    if kind == "freeze":
        assert [*affected, *(spell["held"] for spell in now)] == [USERS] * 4
        assert all(f"{USERS} requests are waiting" in banners[name][0] for name in ("during", "recorded"))
        assert f"{USERS} requests went without" in firing["text"] and f"({USERS} silent)" in record.err
    else:
        assert affected == failed == [int(re.findall(r"(\d+) errors", record.err)[-1])] * 2


class Replicas:
    """Two behind a proxy, which names each in its reply's headers. The fault is the second's."""

    ADDRESSES = ("10.0.0.1:8000", "10.0.0.2:8000")

    def __init__(self, kind):
        self.kind, self.is_well, self.turns, self.hurt = kind, threading.Event(), itertools.count(), []
        self.is_well.set()

    def answer(self, handler):
        place = next(self.turns) % 2
        if self.kind == "errors" and place and not self.is_well.is_set():
            self.hurt.append(time.time())
            return handler.answer(500, b"{}", [("X-Upstream", self.ADDRESSES[place])])
        if self.kind == "killed" and not self.is_well.is_set():
            place = 0
        return handler.stream(self.pieces(handler, place), 0.2, headers=[("X-Upstream", self.ADDRESSES[place])])

    def pieces(self, handler, place):
        for piece in REPLY:
            if place and self.kind != "errors" and not self.is_well.is_set():
                self.hurt.append(time.time())
                if self.kind == "killed":
                    handler.close_connection = True
                    raise OSError
                self.is_well.wait()
            yield piece


@pytest.mark.parametrize(
    ("kind", "state", "harm", "banner"),
    [
        ("stall", "silent", "stall", "10.0.0.2:8000 has stalled"),
        ("errors", "failing", "errors", "Requests are failing"),
        ("killed", "failing", "errors", "Requests are failing"),
    ],
)
def test_one_replicas_fault_is_no_outage_to_any_reader_and_each_counts_the_same_requests(
    cli, kind, state, harm, banner
):
    replicas, status_lines = Replicas(kind), cli.folder / "status.txt"
    with webhook() as hook, scripted(replicas.answer) as server, status_lines.open("w") as stderr:
        record, port = recorder(cli, server.url, "--name recorded --webhook-env HOOK", env={"HOOK": hook.url})
        load = "synthetic --rate 15 --arrivals constant --json --duration 5m --name during"
        run = cli.start(f"run {load} --target http://127.0.0.1:{port}", stderr=stderr)
        wait_for(lambda: len(server.seen) > 100)

        replicas.is_well.clear()
        began_s = time.time()
        try:
            wait_for(lambda: hook.heard)
            wait_for(lambda: banner in status_lines.read_text())  # a line comes only every few seconds
            with LiveRuns(cli.store).now() as live:
                banners = [next(alarms(stats)).text for stats in live.values()]
            now = [spell for name in ("during", "recorded") for spell in cli.json("report", name)["now"]]
        finally:
            replicas.is_well.set()
        wait_for(lambda: len(hook.heard) > 1)
        stop(cli, run)
        stop(cli, record)

    mortems = [cli.json("postmortem", name) for name in ("during", "recorded")]
    incidents = [incident for mortem in mortems for incident in mortem["incidents"]]
    (cli.folder / "n.toml").write_text('traffic_slo = ["latency.p50<1m"]\n')
    [night] = json.loads(cli.here("nightly n.toml --json", status=(0, 1)).out)["results"]
    firing, resolved = (message["body"] for message in hook.heard)

    assert [spell["state"] for spell in now] == [state] * 2
    assert [incident["harm"] for incident in incidents] == [firing["harm"], *night["harms"]] == [harm] * 2
    assert all(text.startswith(banner) for text in banners) and "Traceback" not in status_lines.read_text()
    assert [seconds(told["start"]) for told in (*now, *incidents, firing)] == pytest.approx([began_s] * 5, abs=1)
    assert [mortem["impact"]["downtime_s"] for mortem in mortems] == [0, 0]
    assert incidents[1]["summary"] in resolved["text"] and night["summaries"] == [incidents[1]["summary"]]
    assert [incident["subject"] for incident in incidents] == [Replicas.ADDRESSES[1]] * 2
    # A reply that was held for only the last moment of a stall had not waited for long enough to count.
    suffered = pytest.approx(len(replicas.hurt), abs=16 if kind == "stall" else 0)
    assert [incident["requests_affected"] for incident in incidents] == [suffered] * 2
