"""Nothing lost: kills, a stepped clock, and runs side by side."""

import subprocess
import sys

import pytest

from support.paths import ROOT
from support.servers import HELLO, event, scripted

pytestmark = pytest.mark.e2e

# The wall clock jumps an hour once a file appears.
STEPPING = """
import os, time
real = time.time
time.time = lambda: real() + 3600 * os.path.exists("stepped")
"""


def test_a_kill_of_each_process():
    done = subprocess.run([sys.executable, ROOT / "benchmarks/crashes.py", "8"], capture_output=True, text=True)
    assert "nothing doubled or missing" in done.stdout, done.stderr


def test_a_wall_clock_that_steps_changes_no_figure(cli, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text(STEPPING)
    with scripted(lambda handler: handler.stream([event({"content": "a"}), HELLO], gap_s=0.05)) as server:
        process = cli.start(
            f"run synthetic --target {server.url} --users 2 --duration 3s", env={"PYTHONPATH": str(site)}
        )
        cli.journalled('"requests":[')
        (cli.folder / "stepped").touch()
        cli.finish(process)
    report = cli.report()
    assert (report["outcomes"], report["peak_in_flight"]) == ({"ok": len(server.seen)}, 2)
    assert 2.5 < report["duration_s"] < 10
    assert 0 <= report["ttft_ms"]["p50"] <= report["latency_ms"]["max"] < 5000


def test_two_runs_at_once_on_a_new_store(cli, gb10):
    command = f"run synthetic --target {gb10.target} --users 3 --output-tokens 20 --requests"
    for process in [cli.start(command, count) for count in (60, 61)]:
        cli.finish(process)
    assert sorted((run["requests"], run["status"]) for run in cli.runs()) == [(60, "finished"), (61, "finished")]
