"""Importing, reporting on and opening large runs, and the command's own start-up."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter

from rig import TIDEGAUGE, await_port, check, free_port

# One day, with 5,000 visitors, a heavy tail and one failure in a hundred.
ROWS = """SELECT make_timestamptz(1798000000000000 + (n * 86400e6 / {rows})::BIGINT + (hash(n) % 8000)::BIGINT)
    AS sent_at,
    round(200 * exp((hash(n, 1) % 3000) / 1000), 3) AS latency_ms, round(latency_ms / 9, 3) AS ttft_ms,
    hash(n, 2) % 300 AS output_tokens, 'v' || hash(n, 3) % 5000 AS visitor,
    if(hash(n, 4) % 100 = 0, 'timeout', 'ok') AS outcome FROM range({rows}) r(n)"""
# The same day with 500 incidents of 20 s: in turn an outage, half failing, and ten times slower.
INCIDENTS = 500
BAD_DAY = f"""SELECT * EXCLUDE (n, turn, fault) REPLACE (
        if(fault = 0, 2, if(fault = 2, 10, 1) * latency_ms) AS latency_ms, if(fault = 0, NULL, ttft_ms) AS ttft_ms,
        if(fault = 0 OR (fault = 1 AND n % 2 = 0), 'http_error', outcome) AS outcome)
    FROM (SELECT *, hash(sent_at) AS n, (epoch(sent_at) - 1798000000) / {86400 / INCIDENTS} AS turn,
        if(turn % 1 BETWEEN 0.5 AND {0.5 + 20 * INCIDENTS / 86400}, floor(turn) % 3, NULL) AS fault FROM 'large.csv')"""
SWEEP = """SELECT max(level) FROM (SELECT sum(change) OVER (ORDER BY t, change ROWS UNBOUNDED PRECEDING) AS level FROM (
    SELECT epoch_us(sent_at) AS t, 1 AS change FROM requests
    UNION ALL SELECT epoch_us(sent_at) + (latency_ms * 1000)::BIGINT, -1 FROM requests))"""
SWEEPS = {"report": 3, "postmortem": 4}  # how many plain sweeps each may take


def timed(text):
    """Seconds and MiB."""
    began = time.monotonic()
    process = subprocess.Popen([TIDEGAUGE, *text.split()], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, text
    return time.monotonic() - began, usage.ru_maxrss / 1024


def within(name, text, seconds, mib):
    took_s, used_mib = timed(text)
    results.extend([check(name, took_s, "s", at_most=seconds), check(f"{name}, memory", used_mib, "MiB", at_most=mib)])


def in_child(sql, store=":memory:"):
    """So that this process stays small: a child's peak memory starts from its parent's."""
    code = (
        "import duckdb, sys, time; c = duckdb.connect(sys.argv[1]); t = time.time(); "
        "c.execute(sys.argv[2]).fetchall(); print(time.time() - t)"
    )
    return float(
        subprocess.check_output([sys.executable, "-c", code, store, f"SET enable_progress_bar = false; {sql}"])
    )


results = [check("--help", min(timed("--help")[0] for _ in range(5)), "s", at_most=0.3)]
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    for name, rows in (("small", 10**6), ("large", 10**7)):
        in_child(f"COPY ({ROWS.format(rows=rows)}) TO '{name}.csv'")
        within(f"import of {rows:,} rows", f"import {name}.csv --name day --store {name}.duckdb", 30, 1024)
    in_child(f"COPY ({BAD_DAY}) TO 'bad.csv'")
    timed("import bad.csv --name day --store bad.duckdb")
    # In turns, since a shared machine's speed drifts from minute to minute.
    commands = ("report", "postmortem")
    lines = [
        *(f"{command} --json --store large.duckdb" for command in commands),
        "postmortem --json --store bad.duckdb",
    ]
    turns = [[(in_child(SWEEP, "large.duckdb"), 0), *map(timed, lines)] for _ in range(3)]
    sweep_s, *medians_s, bad_s = (statistics.median(took_s for took_s, _ in each) for each in zip(*turns, strict=True))
    print(f"one plain sweep: {sweep_s:.1f} s")
    results.append(check("their memory", max(mib for turn in turns for _, mib in turn), "MiB", at_most=2048))
    for command, large_s in zip(commands, medians_s, strict=True):
        small_s = timed(f"{command} --json --store small.duckdb")[0]
        results.append(check(f"{command} on 10 million", large_s, "s", at_most=SWEEPS[command] * sweep_s))
        results.append(check(f"{command}, 10 million over 1 million", large_s / small_s, "times", at_most=15))
    results.append(check(f"postmortem on 10 million with {INCIDENTS} incidents", bad_s, "s", at_most=4 * sweep_s))
    told = json.loads(subprocess.check_output([TIDEGAUGE, *lines[-1].split()]))["incidents"]
    print(f"their causes: {dict(Counter(incident['cause'] for incident in told))}")
    results.append(check("incidents found among them", len(told), "", at_least=0.98 * INCIDENTS))
    port = free_port()
    with subprocess.Popen([TIDEGAUGE, "dashboard", "--port", str(port), "--store", "small.duckdb"]) as site:
        try:
            await_port(port)
            urllib.request.urlopen(f"http://127.0.0.1:{port}/").read()
            began = time.monotonic()
            urllib.request.urlopen(f"http://127.0.0.1:{port}/runs/day").read()
            results.append(check("dashboard page of a million requests", time.monotonic() - began, "s", at_most=2))
            urllib.request.urlopen(f"http://127.0.0.1:{port}/runs/day?findings=1").read()
            print(f"its peaks and findings have followed after {time.monotonic() - began:.1f} s")
        finally:
            site.terminate()
sys.exit(not all(results))
