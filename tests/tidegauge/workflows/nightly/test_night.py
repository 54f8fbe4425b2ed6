import fcntl
import http.server
import itertools
import json
import shutil
import threading
import time
from xml.etree import ElementTree

import pytest

from dashboards.site.nights import nights_page
from support.paths import ROOT
from support.processes import hold
from support.rows import T0, plant, request
from support.servers import HELLO, free_port, scripted
from telemetry.store.access import reading, writing


def job(name, url, more="requests = 20"):
    return f'[[run]]\nname = "{name}"\nscenario = "synthetic"\ntarget = "{url}"\nusers = 2\n{more}\n'


@pytest.mark.alone
@pytest.mark.e2e
def test_nights_against_a_server_that_slows_beside_a_dead_one(cli):
    delay_s, hooks = [0.1], []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            hooks.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_error(500)

    with (
        scripted(lambda handler: (time.sleep(delay_s[0]), handler.stream([HELLO]))) as server,
        http.server.HTTPServer(("127.0.0.1", 0), Hook) as hook,
    ):
        threading.Thread(target=hook.handle_request, daemon=True).start()
        config, live = cli.folder / "n.toml", job("live", server.url)
        config.write_text('webhook_env = "HOOK"\n' + job("dead", f"http://127.0.0.1:{free_port()}") + live)
        env = {"HOOK": f"http://127.0.0.1:{hook.server_port}/hook-secret"}
        cli("nightly n.toml --check", env=env)
        assert not server.seen
        first = cli("nightly n.toml", env=env, status=3)
        assert "No baseline yet" in first.out
        assert "hook-secret" not in first.out + first.err
        assert "dead: Cannot reach" in hooks[0]["text"]

        config.write_text('keep_raw = "1s"\n' + live)
        delay_s[0] = 0.3
        second = cli.json("nightly n.toml", status=1)
        assert cli.json("nightly n.toml --accept")["verdict"] == "pass"
    assert second["results"][0]["changes"][0]["verdict"] == "worse"
    folder = cli.folder / second["folder"]
    assert ElementTree.parse(folder / "junit.xml").getroot().attrib["failures"] == "1"
    assert "<svg xmlns" in (folder / "nightly.html").read_text()
    assert (folder.parent / "index.html").read_text().count("nightly.html") == 3
    oldest = cli.runs()[-1]
    assert (oldest["requests"], cli.json("report", oldest["run_id"])["requests"]) == (0, 20)
    with reading(cli.store) as db:
        assert [verdict for _, verdict, _ in nights_page(db, None).document.blocks[-1].rows] == ["pass", "fail", "pass"]


@pytest.mark.alone
@pytest.mark.e2e
def test_a_target_that_freezes_is_no_pass_and_no_baseline(cli):
    numbers = itertools.count()
    with scripted(lambda h: h.stream([b": \n\n"], gap_s=9) if next(numbers) else h.stream([HELLO])) as server:
        (cli.folder / "n.toml").write_text(job("a", server.url, 'duration = "1s"\ngrace = "1s"'))
        (result,) = cli.json("nightly n.toml --accept", status=3)["results"]
    assert (result["problem"], result["trend"][-1]["baseline"]) == ("Most requests failed or hung.", False)


@pytest.mark.e2e
def test_logs_with_an_incident_get_a_post_mortem_and_the_deadline_holds(cli, gb10):
    start_s = time.time() - 3600
    rows = (f"{start_s + n},100,{'timeout' if 60 <= n < 90 else 'ok'}\n" for n in range(200))
    (cli.folder / "day.csv").write_text(f"sent_at,latency_ms,outcome\n{start_s - 90_000},1,ok\n{''.join(rows)}")
    logs = 'deadline = "5s"\n[[logs]]\nname = "day"\nfiles = ["*.csv"]\nslo = ["errors<1%"]\n'
    (cli.folder / "n.toml").write_text(logs + "".join(job(n, gb10.target, 'duration = "1h"') for n in "ab"))
    night = cli.json("nightly n.toml", status=1)
    assert [result["verdict"] for result in night["results"]] == ["fail", "unknown", "unknown"]
    assert (night["results"][0]["harms"], night["results"][0]["slos"][0]["samples"]) == (["outage"], 200)
    assert (cli.folder / night["folder"] / night["results"][0]["postmortem"]).exists()


@pytest.mark.alone
@pytest.mark.e2e
def test_the_example_runs_while_a_viewer_holds_the_store_and_two_cannot_overlap(cli, gb10):
    shutil.copy(ROOT / "examples/nightly.toml", cli.folder)
    cli(f"run synthetic --target {gb10.target} --users 1 --requests 1")
    with (cli.folder / "tidegauge.duckdb.nightly-lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "already running" in cli.error("nightly nightly.toml --store tidegauge.duckdb", status=3)
    holder = hold(cli.store)
    night = cli.json("nightly nightly.toml --store tidegauge.duckdb")
    holder.communicate(b"\n")
    assert all("store is held" in result["baseline_note"] for result in night["results"])
    assert cli.sql("SELECT count(*) AS n FROM results WHERE kind = 'night'") == [{"n": 2}]


def test_a_wrong_key_is_placed(cli):
    (cli.folder / "n.toml").write_text(job("a", "http://127.0.0.1:1", 'duraton = "1s"'))
    assert (
        "line 6, run[0]: there is no key 'duraton'. Did you mean 'duration'?"
        in cli.here("nightly n.toml --check", status=2).err
    )


@pytest.mark.parametrize("slo", ["", 'slo = ["errors<1%"]'])
@pytest.mark.e2e
def test_clients_that_gave_up_fail_the_night_and_the_webhook_says_what_the_post_mortem_says(cli, monkeypatch, slo):
    start_s, statuses = time.time() - 3600, [499 if 60 <= n < 90 else 200 for n in range(200)]
    lines = (
        f"192.0.2.1 - - [{time.strftime('%d/%b/%Y:%H:%M:%S', time.gmtime(start_s + n))} +0000] "
        f'"POST /v1/chat/completions HTTP/1.1" {status} {900 * (status == 200)} "-" "app" '
        f"msec={start_s + n:.3f} rt={0.3 if status == 200 else 8}\n"
        for n, status in enumerate(statuses)
    )
    (cli.folder / "access.log").write_text("".join(lines))
    (cli.folder / "n.toml").write_text(f'webhook_env = "HOOK"\n[[logs]]\nname = "day"\nfiles = ["access.log"]\n{slo}')
    with scripted(lambda handler: handler.answer(200, b"{}"), path="/hook") as hook:
        monkeypatch.setenv("HOOK", f"{hook.url}/hook")
        night = json.loads(cli.here("nightly n.toml --json", status=1).out)
    (incident,) = cli.json("postmortem day")["incidents"]
    assert (night["results"][0]["summaries"], incident["requests_affected"]) == ([incident["summary"]], 30)
    assert incident["summary"] in hook.seen[0]["body"]["text"]


@pytest.mark.e2e
def test_traffic_slo_adds_to_a_recordings_own(cli):
    began_s = time.time() - 1000
    recording = {"source": "record", "name": "day", "settings": {"slo": ["latency.p50<50ms"]}}
    recording |= {"created_at": began_s, "started_at": began_s, "ended_at": began_s + 200}
    with writing(cli.store) as db:
        plant(db, run=recording, requests=[request(began_s - T0 + n) for n in range(200)])
    (cli.folder / "n.toml").write_text('traffic_slo = ["errors<1%"]\n')
    [day] = json.loads(cli.here("nightly n.toml --json", status=1).out)["results"]
    assert {slo["slo"]: slo["verdict"] for slo in day["slos"]} == {"latency.p50<50ms": "fail", "errors<1%": "pass"}


def test_a_night_that_was_to_judge_traffic_and_found_none_is_no_pass(cli):
    (cli.folder / "n.toml").write_text('traffic_slo = ["errors<1%"]\n')
    assert json.loads(cli.here("nightly n.toml --json", status=3).out)["verdict"] == "unknown"
