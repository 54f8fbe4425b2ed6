"""Each request's stored figures against what the metronome did for that same request: `python accuracy.py [CASE...]`.

Every case keeps the worker busy, so its streams are read seldom. Times are from the kernel's stamp on the request, so
that the metronome's own delay in reading it counts as the server's.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rig import GAP_MS, TIDEGAUGE, TOKENS, TTFT_MS, check, metronome, nearest_rank

import tidegauge

SECONDS = 15
STALL_MS = 500
WAVES_SHOWN = 8


@dataclass
class Case:
    load: str
    timing: tuple[int, int, int] = (TTFT_MS, GAP_MS, TOKENS)
    stall: tuple[float, ...] = ()
    modes: tuple[str, ...] = ()


OPEN, CLOSED = "--rate 250 --arrivals constant", "--users 520 --warmup 3s"
CASES = {
    "open": Case(OPEN),
    "stall": Case(OPEN, stall=(8, STALL_MS / 1000)),
    "unknown-length": Case(OPEN, modes=("STOPS",)),
    "nagle": Case(OPEN, modes=("NAGLE",)),
    "nagle-busy": Case("--rate 170 --arrivals constant", modes=("NAGLE",)),
    "nagle-closed": Case("--users 300 --warmup 3s", modes=("NAGLE",)),
    "nagle-slow": Case("--rate 150", timing=(100, 35, 60), modes=("NAGLE",)),
    "nagle-brief": Case("--users 10", timing=(20, 4, 30), modes=("NAGLE",)),
    "closed": Case(CLOSED),
    "closed-unknown-length": Case(CLOSED, modes=("STOPS",)),
    "closed-brief": Case("--users 40 --warmup 3s", timing=(50, 4, 50)),
}


def run(case: Case, folder: Path) -> tuple[dict, list[tuple[dict, dict]]]:
    """The report, and each request's row beside the truth."""
    with metronome(folder, SECONDS + 60, case.timing, case.stall, case.modes) as (port, server):
        os.sched_setaffinity(server.pid, {max(os.sched_getaffinity(0))})
        flags = f"{case.load} --duration {SECONDS}s --prompt-tokens 32 --output-tokens {case.timing[2]} --json"
        command = [TIDEGAUGE, "run", "synthetic", "--target", f"http://127.0.0.1:{port}", *flags.split()]
        report = json.loads(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)
    with (folder / "truth.csv").open() as file:
        truths = {row.pop("request_id"): {k: float(v) for k, v in row.items()} for row in csv.DictReader(file)}
    rows = tidegauge.sql("FROM requests", folder / "tidegauge.duckdb")
    return report, [(row, truths[row["request_id"]]) for row in rows]


def _late_ms(row: dict, true: dict) -> float:
    return row["latency_ms"] - true["latency_ms"] - true["unread_ms"]


def judge(case: Case, report: dict, pairs: list[tuple[dict, dict]]):
    def p99(error) -> float:
        return nearest_rank([abs(error(*pair)) for pair in pairs], 99)

    if flagged := [(row, true) for row, true in pairs if row["end_doubt_ms"]]:
        worst_ms = max(_late_ms(*pair) for pair in flagged)
        others_ms = nearest_rank([abs(_late_ms(*pair)) for pair in pairs if not pair[0]["end_doubt_ms"]] or [0], 99)
        print(f"       {len(flagged):,} of {len(pairs):,} ends are flagged, the worst {worst_ms:.0f} ms late")
        print(f"       latency_ms of the others, error p99: {others_ms:.2f} ms")
    for name, most_ms in (("ttft_ms", 0.5), ("latency_ms", 1)):
        error_ms = p99(lambda row, true, name=name: row[name] - true[name] - true["unread_ms"])
        yield check(f"{name}, error p99", error_ms, "ms", at_most=most_ms)
    yield check(
        "tpot_ms, error p99", p99(lambda row, true: 100 * (row["tpot_ms"] / true["tpot_ms"] - 1)), "%", at_most=1
    )
    yield check("tokens miscounted", sum(row["chunks"] != true["tokens"] for row, true in pairs), "", at_most=0)
    gap_ms = p99(lambda row, true: row["max_gap_ms"] - true["max_gap_ms"])
    print(f"       max_gap_ms, error p99: {gap_ms:.1f} ms; the report says {report['generator']['coarse_gaps']}")
    if stalled := [(row, true) for row, true in pairs if true["max_gap_ms"] >= STALL_MS]:
        worst = max(abs(row["max_gap_ms"] / true["max_gap_ms"] - 1) for row, true in stalled)
        yield check(f"the stall, at worst in {len(stalled)} replies", 100 * worst, "%", at_most=2)
    if "--users" in case.load:
        yield check("throughput lost between requests", 100 * idle_share(pairs), "%", at_most=1)
        waves = ", ".join(f"{error_ms:.1f}" for error_ms in ttft_errors_by_wave_ms(pairs)[:WAVES_SHOWN])
        print(f"       ttft_ms, error p99 of each user's first request, its second, and so on: {waves}")
    print(f"       {report['output_tokens_per_s']:,.0f} tokens/s; limited: {report['generator']['limited']}")


def ttft_errors_by_wave_ms(pairs: list[tuple[dict, dict]]) -> list[float]:
    errors_ms: dict[str, list[float]] = {}
    for row, true in sorted(pairs, key=lambda pair: pair[0]["sent_at"]):
        errors_ms.setdefault(row["visitor"], []).append(abs(row["ttft_ms"] - true["ttft_ms"] - true["unread_ms"]))
    return [nearest_rank(list(wave), 99) for wave in zip(*errors_ms.values(), strict=False)]


def idle_share(pairs: list[tuple[dict, dict]]) -> float:
    """Of each user's time from its first request to its last, the share in which the server had none from it."""
    spans: dict[str, list[tuple[float, float]]] = {}
    for row, true in pairs:
        began_s = true["arrived_s"] - true["unread_ms"] / 1000
        spans.setdefault(row["visitor"], []).append((began_s, true["arrived_s"] + true["latency_ms"] / 1000))
    served_s = sum(end_s - began_s for own in spans.values() for began_s, end_s in sorted(own)[:-1])
    return 1 - served_s / sum(max(own)[0] - min(own)[0] for own in spans.values())


results = []
for name in sys.argv[1:] or CASES:
    print(name)
    with tempfile.TemporaryDirectory() as folder:
        results += judge(CASES[name], *run(CASES[name], Path(folder)))
sys.exit(not all(results))
