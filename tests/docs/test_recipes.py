"""The architecture page's recipes, applied as written to a copy of the source."""

import json
import re
import shutil
import time

import pytest

from support.findings import near, spans
from support.paths import ROOT
from support.processes import wait_for
from support.rows import T0
from support.servers import free_port, listening, scripted
from support.web import fetch, serve

PACKAGES = ("telemetry", "loadgen", "reports", "dashboards", "tidegauge")
pytestmark = pytest.mark.e2e


def apply_recipe(title, folder):
    recipe = (ROOT / "docs/architecture.md").read_text().split(f"### {title}\n")[1].split("\n##")[0]
    for path, code in re.findall(r"```py\n# (\S+)\n(.*?)```", recipe, re.DOTALL):
        (folder / path).write_text(code)
    ((path, diff),) = re.findall(r"```diff\n--- (\S+)\n(.*?)```", recipe, re.DOTALL)
    before, after = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-")
    source = (folder / path).read_text()
    assert source.count(before) == 1
    (folder / path).write_text(source.replace(before, after))


@pytest.fixture
def extended(tmp_path_factory):
    """Gives the environment in which the command has that recipe."""

    def extend(title):
        folder = tmp_path_factory.mktemp("source")
        for package in PACKAGES:
            shutil.copytree(ROOT / package, folder / package)
        apply_recipe(title, folder)
        return {"PYTHONPATH": str(folder)}

    return extend


def test_an_api(cli, extended):
    env, reply = extended("Add an API"), [b'data: {"token": "Hi"}\n\n', b'data: {"token": "!", "finish": "stop"}\n\n']
    with scripted(lambda handler: handler.stream(reply), path="/v1/tokens") as server:
        port = free_port()
        recorder = cli.start(f"record --target {server.url} --port {port} --json", env=env)
        wait_for(lambda: listening(port))
        load = f"--target http://127.0.0.1:{port}/v1/tokens --users 1 --requests 3 --output-tokens 2"
        sent = cli.json(f"run synthetic {load}", env=env)
        assert "has no tool calls" in cli.error(f"run agent {load}", env=env)
        recorder.terminate()
        seen = json.loads(cli.finish(recorder).out)
    assert (sent["outcomes"], sent["output_tokens"], server.seen[0]["body"]["limit"]) == ({"ok": 3}, 6, 2)
    assert (list(seen["by_kind"]), seen["outcomes"], seen["output_tokens"]) == (["generate"], {"ok": 3}, 6)


def test_a_log_format(cli, extended):
    env = extended("Add a log format")
    lines = [
        f"gateway {T0 + n} /v1/chat/completions {503 if 100 <= n < 160 else 200} 0.25 a:8000\n" for n in range(300)
    ]
    for count in (200, 300):
        (cli.folder / "g.log").write_text("".join(lines[:count]))
        imported = cli.json("import g.log", env=env)
    assert (imported["files"][0]["format"], imported["added"]) == ("gateway log", 100)
    found = cli.json("postmortem", env=env)
    assert spans(found) == near(("outage", 100, 160))
    assert "mixed_counters" in [item["code"] for item in found["ruled_out"]]  # which takes a proxy's access log


def test_a_signal(cli, extended, gb10):
    env = extended("Add a signal")
    _, dashboard = serve(cli, "dashboard", env=env)
    load = cli.start(
        f"run synthetic --target {gb10.replicas[0]} --replica {gb10.replicas[0]} --users 2 --duration 90s", env=env
    )
    cli.journalled('"drafts_total"', 4)
    assert re.search(r"tidegauge_replica_drafts_total\{.*\} [1-9]", fetch(f"{dashboard}/metrics")[1])
    load.terminate()
    cli.finish(load)
    cli("report --markdown r.md", env=env)
    assert "Speculative drafts" in (cli.folder / "r.md").read_text()
    drafts = "other_signals['drafts_total']"
    assert cli.sql(f"SELECT max({drafts}) > min({drafts}) AS grew FROM samples") == [{"grew": True}]


def test_a_metric(cli, extended):
    env, now_s = extended("Add a metric"), time.time()
    (cli.folder / "n.toml").write_text('[[logs]]\nname = "day"\nfiles = ["quick.csv"]\n')
    for name, ttft_ms in (("quick", 90), ("slow", 10)):
        rows = "".join(f"{now_s - 900 + n},100,{ttft_ms}\n" for n in range(600))
        (cli.folder / f"{name}.csv").write_text(f"sent_at,latency_ms,ttft_ms\n{rows}")
    night = cli.json("nightly n.toml", env=env)
    assert night["results"][0]["values"]["streaming_ms.p50"] == 10
    cli("import slow.csv --name slow")
    assert cli.json("report slow --slo streaming.p95<50ms", env=env, status=1)["streaming_ms"]["p95"] == 90
    assert "B is worse than A: Streaming p50" in cli("compare day slow", env=env, status=1).out
