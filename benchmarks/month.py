"""Reporting on thirty days of `watch`: two replicas, alone and then with their hosts and GPUs, read once a second."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from rig import TIDEGAUGE, await_port, check, free_port

from telemetry.records import Run, RunSource, RunStatus
from telemetry.store.db import connect

START_S, SECONDS = 1798000000, 30 * 86400
# The second replica is down for two minutes on day 10, and its GPU's clock is stuck for ten on day 20.
DOWN_S, STUCK_S = 10 * 86400, 20 * 86400
READ = f"""SELECT 'month' AS run_id, n // 2 AS s, n % 2 AS copy,
    make_timestamptz(({START_S} + s) * 1000000 + (hash(n) % 20000)::BIGINT) AS ts, (hash(n, 1) % 4)::INT AS load,
    copy = 1 AND s BETWEEN {DOWN_S} AND {DOWN_S + 119} AS is_down,
    if(copy = 1 AND s >= {DOWN_S}, s - {DOWN_S}, s + 5000) AS age_s, age_s * 100 + hash(n, 2) % 50 AS work"""
COUNTERS = {
    "prompt_tokens": 20, "output_tokens": 1, "prefix_queries": 20, "prefix_hits": 12, "draft_tokens": 2,
    "accepted_tokens": 1, "requests": 0.004, "finished": 0.004, "preemptions": 0,
}  # fmt: skip
OF_REPLICAS = {
    "process_started_s": f"{START_S} + s - age_s",
    "running": "load",
    "waiting": "0",
    "kv_used_share": "load * 0.07 + work % 50 / 3217",
    **{f"{name}_total": f"floor(work * {rate})" for name, rate in COUNTERS.items()},
    **{f"{phase}_s_total": f"work / {share}" for phase, share in (("queue", 7919), ("prefill", 613), ("decode", 47))},
}
OF_HOSTS = f"""2e10 + hash(n) % 100000 * 4096 AS memory_available_bytes, 1.28e11 AS memory_total_bytes,
    MAP {{'swap_free_bytes': 1.6e10, 'swap_total_bytes': 1.6e10, 'host_booted_s': {START_S - 9000}}} AS other_signals"""


def fill(store, with_hosts):
    """The sources take turns in the table, as they do under `watch`."""
    with connect(Path(store), write=True) as db:
        db.insert("runs", "month", [Run("month", RunSource.WATCH, START_S, RunStatus.FINISHED, started_at=START_S)])
        values = ", ".join(f"if(is_host OR is_down, NULL, {sql}) AS {name}" for name, sql in OF_REPLICAS.items())
        hosts = ", ".join(
            f"if(is_host, {name}, NULL) AS {name}"
            for name in ("memory_available_bytes", "memory_total_bytes", "other_signals")
        )
        db.execute(
            f"""INSERT INTO samples BY NAME
                SELECT run_id, ts, 'gb10-' || copy || if(is_host, ':9100', ':8000') AS replica,
                    if(is_host, NULL, NOT is_down) AS healthy, {values}, {hosts}
                FROM ({READ}, is_host, {OF_HOSTS}
                      FROM (SELECT m // 2 AS n, m % 2 = 1 AS is_host FROM range({4 * SECONDS}) r(m)))
                WHERE {with_hosts} OR NOT is_host"""
        )
        if not with_hosts:
            return
        db.execute(
            f"""INSERT INTO gpu_samples BY NAME
                SELECT run_id, ts, 'gb10-' || copy || ':9400' AS host, 0 AS gpu, 'NVIDIA GB10' AS name,
                    if(copy = 1 AND s BETWEEN {STUCK_S} AND {STUCK_S + 599}, 799, 2400 + 13 * load) AS clock_mhz,
                    80 + work % 50 / 3 AS power_w, 60 + load AS temperature_c, 0.96 AS busy_share,
                    0 AS throttle_reasons, 1 + work % 50 / 9e3 AS span_s, power_w * span_s AS energy_j
                FROM ({READ} FROM range({2 * SECONDS}) r(n))"""
        )


def timed(command):
    began = time.monotonic()
    printed = subprocess.check_output([TIDEGAUGE, *command.split(), "--json"])
    return time.monotonic() - began, json.loads(printed)


def page_s():
    port = free_port()
    with subprocess.Popen([TIDEGAUGE, "dashboard", "--port", str(port)]) as site:
        try:
            await_port(port)
            urllib.request.urlopen(f"http://127.0.0.1:{port}/").read()
            began = time.monotonic()
            urllib.request.urlopen(f"http://127.0.0.1:{port}/runs/month").read()
            return time.monotonic() - began
        finally:
            site.terminate()


def measure(with_hosts):
    fill("tidegauge.duckdb", with_hosts)
    postmortem_s, told = timed("postmortem")
    causes = sorted(incident["cause"] for incident in told["incidents"])
    print(f"{'With hosts and GPUs' if with_hosts else 'Replicas alone'}; causes: {causes}")
    return [
        check("report on a month", timed("report")[0], "s", at_most=5),
        check("its dashboard page", page_s(), "s", at_most=5),
        check("its post-mortem", postmortem_s, "s", at_most=15),
        causes == ["gpu_throttled"] * with_hosts + ["restart"],
    ]


if __name__ == "__main__":
    results = []
    for with_hosts in (False, True):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            results += measure(with_hosts)
    sys.exit(not all(results))
