"""Makes a store and a journal with the installed release: `python make_store.py FOLDER`.

It drives the commands as a user would, against the simulators, until every table has rows. Run it once for a release
that changes the store's format, and then `pin.py` on the same folder.
"""

import contextlib
import gzip
import json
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
"""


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
    return " ".join(f"--replica {r} --node {n}" for r, n in zip(sim["replicas"], sim["nodes"], strict=True))


def nights_and_loads(sim):
    target = sim["target"]
    for prune in ('keep_raw = "1s"', ""):  # first, so that only these runs are pruned
        (scratch / "night.toml").write_text(NIGHTLY.format(target=target, prune=prune))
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


def real_traffic(sim):
    command(f"watch {scraping(sim)} --replica {sim['target']} --duration 4s --name watched")
    with start(f"record --target {sim['target']} --port 18070 --duration 4s --name recorded"):
        time.sleep(2)
        for stream in (True, False, True):
            body = json.dumps({"messages": [], "max_tokens": 20, "stream": stream}).encode()
            urllib.request.urlopen("http://127.0.0.1:18070/v1/chat/completions", body).read()


def outage():
    with simulator("gb10 --speed 20 --fail-timeout 7s --fault death@5s+3s --log-dir logs") as sim:
        flags = f"--target {sim['target']} {scraping(sim)} --rate 6 --duration 15s --output-tokens 20 --seed 1"
        with start(f"run synthetic {flags} --slo errors<1% --name outage"):
            time.sleep(3.5)
            urllib.request.urlopen(f"{sim['target']}/v1/chat/completions", b'{"messages": []}').read()
    command("import logs/access.log logs/error.log logs/journal.jsonl --into outage")


def imports():
    for capture in CAPTURES.glob("*/*"):
        shutil.copy(capture, scratch)
    command("import quick-restart-access-timing.log quick-restart-error.log quick-restart-events.csv --name logs")
    command("import quick-restart-access-combined.log --name combined")
    command("import quick-restart-client.jsonl --name table")
    command("import telemetry.jsonl telemetry.rollup.jsonl rotation-events.synthetic.jsonl --name fpga-logs")


def killed(sim, name):
    """Its first seconds are in the store, open requests included, and the rest only in its journal."""
    with start(f"run synthetic --target {sim['target']} --users 3 --duration 60s --name {name}") as process:
        time.sleep(4)
        command("runs")
        time.sleep(1)
        process.kill()
    time.sleep(2)


folder = Path(sys.argv[1])
with tempfile.TemporaryDirectory() as name:
    scratch = Path(name)
    with simulator("gb10 --speed 20") as gb10:
        nights_and_loads(gb10)
        real_traffic(gb10)
        with simulator("fpga") as fpga:
            command(f"run chat --target {fpga['target']} --users 12 --duration 8s --seed 1 --name typing")
        outage()
        imports()
        killed(gb10, "killed")
    with duckdb.connect(scratch / "tidegauge.duckdb") as store:
        store.execute("CHECKPOINT")
        for (table,) in store.execute("SHOW TABLES").fetchall():
            assert store.execute(f"FROM {table}").fetchall(), f"{table} is empty"
    (folder / "store.duckdb.gz").write_bytes(gzip.compress((scratch / "tidegauge.duckdb").read_bytes(), mtime=0))
    shutil.copytree(scratch / "tidegauge.duckdb.journal", folder / "journal")
