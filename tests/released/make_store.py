"""Keeps what the installed release stores: `python make_store.py FOLDER`.

It drives the commands as a user would, against the simulators, until every table has rows. The folder gets the store,
its salt and journals, some `.tgrun` files and a night's JSON. Run it once for a release that changes any of these.
"""

import contextlib
import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import duckdb

TIDEGAUGE = Path(sys.executable).with_name("tidegauge")
CAPTURES = Path(__file__).parents[1] / "captures"
NIGHTLY = """{prune}
[[run]]
name = "night-run"
scenario = "synthetic"
target = "{target}"
users = 2
requests = 24
output_tokens = 20
slo = ["latency.p95<5s"]

[[ceiling]]
name = "night-ceiling"
scenario = "synthetic"
target = "{target}"
output_tokens = 50
steps = [2, 4]
step_duration = "2s"

[[grid]]
name = "night-grid"
target = "{target}"
depth = [0]
users = [1]
prompt_tokens = 200
output_tokens = 20
"""
SLOWER_NIGHT = '[[logs]]\nname = "day"\nfiles = ["day.csv"]\nslo = ["latency.p50<200ms"]\n'
# All of these are made up.
CALLERS = [
    ({"Authorization": "Bearer made-up-key-1"}, {}),
    ({"Authorization": "Bearer made-up-key-2"}, {"user": "ada@example.com"}),
    ({}, {"user": "batch"}),
]
SPEND_LOG = [
    {"request_id": f"spend-{n}", "call_type": "acompletion", "api_key": f"made-up-key-{1 + n % 2}", "status": "success"}
    | {"startTime": f"2026-03-04T02:00:0{n}Z", "endTime": f"2026-03-04T02:00:0{n + 1}Z", "completion_tokens": 9}
    | ({"end_user": "grace@example.com"} if n == 3 else {})
    for n in range(4)
]
EVENTS = "2026-03-04T02:00:01Z blocked 203.0.113.77 for ada@example.com\n"
EXPORTED = ("agent", "ceiling-short", "recorded", "logs", "spend")


def start(text):
    return subprocess.Popen([TIDEGAUGE, *text.split()], cwd=scratch, stdout=subprocess.PIPE)


def command(text):
    process = start(text)
    process.communicate()
    assert process.returncode != 2, text


@contextlib.contextmanager
def simulator(flags):
    with start(f"sim {flags} --port 0 --json") as process:
        try:
            yield json.loads(process.stdout.readline())
        finally:
            process.terminate()


def scraping(sim):
    return " ".join(
        f"--replica {replica} --node {node} --gpu {gpu}"
        for replica, node, gpu in zip(sim["replicas"], sim["nodes"], sim["gpus"], strict=True)
    )


def nights_and_loads(sim):
    target = sim["target"]
    for prune in ('keep_raw = "1s"', ""):  # first, so that only these runs are pruned
        (scratch / "night.toml").write_text(NIGHTLY.format(target=target, prune=prune))
        command("nightly night.toml")
    (scratch / "night.toml").write_text(SLOWER_NIGHT)
    rows = "sent_at,latency_ms\n"
    for latency_ms in (100, 300):
        rows += "".join(f"{time.time() - 9000 + 10 * latency_ms + n},{latency_ms}\n" for n in range(latency_ms))
        (scratch / "day.csv").write_text(rows)
        command("nightly night.toml")
    slos = "--slo ttft.p95<5s --slo errors<1% --slo tpot.p50<=1ms"
    load = f"--target {target} --seed 1 --grace 1s"
    command(f"run agent {load} {scraping(sim)} {slos} --users 8 --duration 5s --warmup 1s --name agent --tag build=7")
    for name, tokens in (("before", 20), ("after", 40)):
        command(f"run synthetic {load} --users 3 --duration 6s --output-tokens {tokens} --name {name}")
    for name, tokens in (("ceiling-short", 200), ("ceiling-long", 4000)):
        steps = "--steps 4,16,48 --step-duration 2s --slo ttft.p95<300ms --output-tokens 100"
        command(f"ceiling synthetic {load} {scraping(sim)} {steps} --prompt-tokens {tokens} --name {name}")
    command(f"ceiling synthetic {load} --rate 1 --steps 5,40 --step-duration 3s --name ceiling-rate")
    command(f"grid --target {target} --depth 0,512 --prompt-tokens 200 --output-tokens 20 --name grid")


def call(port):
    for stream, (headers, fields) in zip((True, False, True), CALLERS, strict=True):
        body = json.dumps({"messages": [], "max_tokens": 20, "stream": stream, **fields}).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/chat/completions", body, headers)
        urllib.request.urlopen(request).read()


def real_traffic(sim):
    command(f"watch {scraping(sim)} --replica {sim['target']} --duration 4s --name watched")
    with start(f"record --target {sim['target']} --port 18070 --duration 4s --name recorded"):
        time.sleep(2)
        call(18070)
    os.environ["KEY"] = "made-up-key-1"
    command("clients --name ${KEY}=alice --name ada@example.com=Ada")
    command("note recorded deployed")


def outage():
    with simulator("gb10 --speed 20 --fail-timeout 7s --fault death@5s+3s --log-dir logs") as sim:
        flags = f"--target {sim['target']} {scraping(sim)} --rate 6 --duration 15s --output-tokens 20 --seed 1"
        with start(f"run synthetic {flags} --slo errors<1% --name outage"):
            time.sleep(3.5)
            urllib.request.urlopen(f"{sim['target']}/v1/chat/completions", b'{"messages": []}').read()
    command("import logs/access.log logs/error.log logs/journal.jsonl --into outage")


def imports():
    for capture in (*CAPTURES.glob("nginx/*"), *CAPTURES.glob("fpga/*")):
        shutil.copy(capture, scratch)
    command("import quick-restart-access-timing.log quick-restart-error.log quick-restart-events.csv --name logs")
    command("import quick-restart-access-combined.log --name combined")
    command("import quick-restart-client.jsonl --name table")
    command("import telemetry.jsonl telemetry.rollup.jsonl rotation-events.synthetic.jsonl --name fpga-logs")
    for capture in CAPTURES.glob("incidents/gpu-neighbour/*.csv"):
        command(f"import {capture} --name {capture.stem} --host gpu-host")
    (scratch / "spend.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in SPEND_LOG))
    (scratch / "events.txt").write_text(EVENTS)
    command("import spend.jsonl events.txt --name spend")


def killed(sim):
    """Their first seconds are in the store, open requests included, and the rest only in their journals.

    The recorder's has been trimmed, which takes 30 s from when it is loaded.
    """
    with start(f"record --target {sim['target']} --port 18070 --name trimmed") as recorder:
        time.sleep(3)
        call(18070)
        time.sleep(1)
        command("runs")
        time.sleep(34)
        with start(f"run synthetic --target {sim['target']} --users 3 --duration 60s --name killed") as load:
            time.sleep(4)
            command("runs")
            call(18070)
            time.sleep(1)
            load.kill()
        recorder.kill()
    time.sleep(3)


def keep(folder):
    with duckdb.connect(scratch / "tidegauge.duckdb") as store:
        store.execute("CHECKPOINT")
        for (table,) in store.execute("SHOW TABLES").fetchall():
            assert store.execute(f"FROM {table}").fetchall(), f"{table} is empty"
    (folder / "store.duckdb.gz").write_bytes(gzip.compress((scratch / "tidegauge.duckdb").read_bytes(), mtime=0))
    shutil.copy(scratch / "tidegauge.duckdb.salt", folder / "salt")
    shutil.copytree(scratch / "tidegauge.duckdb.journal", folder / "journal")
    night = sorted(scratch.glob("*/*/nightly.json"))[-1]
    (folder / "nightly.json").write_text(night.read_text().replace(str(scratch), "FOLDER"))


folder = Path(sys.argv[1]).absolute()
folder.mkdir()
with tempfile.TemporaryDirectory() as name:
    scratch = Path(name)
    with simulator("gb10 --speed 20") as gb10:
        nights_and_loads(gb10)
        real_traffic(gb10)
        with simulator("fpga") as fpga:
            command(f"run chat --target {fpga['target']} --users 12 --duration 8s --seed 1 --name typing")
        outage()
        imports()
        for run in EXPORTED:
            command(f"export {run} -o {folder / run}.tgrun")
        killed(gb10)
    keep(folder)
