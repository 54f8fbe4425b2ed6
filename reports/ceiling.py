"""What a ceiling's steps amount to, and its document."""

import math
from collections.abc import Iterator

from reports import charts
from reports.document import Block, Document, Heading, Table, Text
from reports.summary import describe, simulated_label
from reports.words import count, ms, number, percent
from telemetry.figures.step import GROWING_QUEUE
from telemetry.figures.summary import describe_run
from telemetry.figures.totals import ratio
from telemetry.records import Run
from telemetry.store.access import list_runs, results_of
from telemetry.store.db import Db, Row

NEAR_PEAK = 0.95  # more load that adds less than this is not worth its latency
PAST_PEAK = 0.9


def ceiling_of(db: Db, run: Run) -> Row:
    """What `ceiling --json` prints, from the steps kept."""
    steps = [result.figures for result in results_of(db, run.run_id, "step")]
    ending = next((result.figures for result in results_of(db, run.run_id, "search")), {"ended_by": "an interrupt"})
    settings = run.settings or {}
    backends = max((len(step["replicas"]["each"]) for step in steps if step["replicas"]), default=0)
    found = conclude(steps, settings["load_model"], bool(settings["slo"]), len(settings["replica"]) or backends)
    return {"run": describe_run(run), **found, **ending, "headroom": None, "steps": steps}


def latest_ceiling(db: Db, target: str | None) -> Row | None:
    ceilings = (ceiling_of(db, run) for run in list_runs(db, "source = 'ceiling' AND target = ?", target))
    return next((ceiling for ceiling in ceilings if ceiling["ceiling"]), None)


def conclude(steps: list[Row], unit: str, has_slo: bool, replicas: int) -> Row:
    def level(step: Row | None) -> float | None:
        return step[unit] if step else None

    def highest(some: list[Row]) -> Row | None:
        return max(reversed(some), key=lambda step: step[unit], default=None)

    def tokens(step: Row) -> float:
        return step["output_tokens_per_s"] or 0.0

    whole = (step for step in steps if not (step["generator"]["limited"] or step["generator"]["gaps"]))
    fair = sorted((step for step in whole if step["outcomes"].get("ok")), key=lambda step: step[unit])
    failing = min((step[unit] for step in steps if step["verdict"] == "fail"), default=math.inf)
    passed = highest([step for step in fair if step["verdict"] == "pass" and step[unit] < failing])
    peak = max(fair, key=tokens, default=None)
    knee = next((step for step in fair if peak and tokens(step) >= NEAR_PEAK * tokens(peak)), None)
    top = passed if has_slo else knee if knee is None or knee[unit] < failing else passed
    falls = peak and any(step[unit] > peak[unit] and tokens(step) < PAST_PEAK * tokens(peak) for step in fair)
    erring = min((step[unit] for step in fair if step["failed"]), default=math.inf)
    settled = [step for step in fair if step["why"] != GROWING_QUEUE and step["still_open"] <= 0.01 * step["requests"]]
    clean = highest([step for step in settled if step[unit] < erring])
    advised = min(filter(None, (top, knee)), key=lambda step: step[unit]) if top else None
    none_met_slo = has_slo and steps and failing == min(step[unit] for step in steps)
    concurrency = advised and advised["mean_in_flight"]
    return {
        "ceiling": level(top),
        "unit": unit,
        "at_least": bool(top) and failing == math.inf and (has_slo or top is highest(fair)),
        "slo_ceiling": level(passed) if has_slo else None,
        "first_failing": None if failing == math.inf else failing,
        "requests_per_s": top and top["requests_per_s"],
        "highest_without_errors": clean
        and {
            unit: clean[unit],
            "p95_ms": clean["latency_ms"]["p95"],
            "requesters": clean.get("users") or clean["peak_in_flight"],
        },
        "throughput_peak": peak and {unit: peak[unit], "output_tokens_per_s": tokens(peak)},
        "falls_after": level(peak) if falls else None,
        "replicas": replicas or None,
        "concurrency_per_replica": max(1, round(concurrency / (replicas or 1))) if concurrency else None,
        "verdict": "pass" if top else "fail" if none_met_slo else "unknown",
    }


def headroom(ceiling: Row, real: Row) -> Row:
    """Over the figures of real traffic, in two ways that answer different questions."""
    clean = ceiling["highest_without_errors"] or {}
    at_slo = ceiling["requests_per_s"] if ceiling["slo_ceiling"] else None
    return {
        "at_slo": {
            "times": ratio(at_slo, real["peak_requests_per_s"]),
            "requests_per_s": at_slo,
            "peak_requests_per_s": real["peak_requests_per_s"],
        },
        "error_free": {
            "times": ratio(clean.get("requesters"), real["peak_connections"]),
            "requesters": clean.get("requesters"),
            "peak_connections": real["peak_connections"],
            "p95_ms": clean.get("p95_ms"),
        },
    }


def headroom_rows(ceiling: Row, room: Row) -> list[list[str]]:
    slo, free = room["at_slo"], room["error_free"]
    at_slo = f"{number(slo['requests_per_s'])} requests/s over a real peak of {number(slo['peak_requests_per_s'])}"
    connections = f"{number(free['requesters'])} busy requesters over {number(free['peak_connections'])} connections"
    unknown = "unknown: " + (
        "the real run has no request rate" if slo["requests_per_s"] else "the ceiling met no --slo"
    )
    return [
        [
            "Headroom at the SLO",
            f"{'at least ' * ceiling['at_least']}{number(slo['times'])} times: {at_slo}" if slo["times"] else unknown,
        ],
        [
            "Headroom without errors",
            f"{number(free['times'])} times: {connections}, but at a p95 of {ms(free['p95_ms'])}"
            if free["times"]
            else "unknown: it needs an error-free step, and the real run's peak connections",
        ],
    ]


def load_words(level: float | None, unit: str) -> str:
    return count(level, "user") if unit == "users" else f"{number(level)} arrivals/s"


def headline(ceiling: Row) -> str:
    if ceiling["ceiling"] is None:
        return (
            "No level met the SLO."
            if ceiling["verdict"] == "fail"
            else "The ceiling is unknown: no step gave a sound verdict."
        )
    level = f"{'at least ' * ceiling['at_least']}{load_words(ceiling['ceiling'], ceiling['unit'])}"
    what = "meets the SLO up to" if ceiling["slo_ceiling"] else "gains throughput up to"
    return f"The server {what} {level}, serving {number(ceiling['requests_per_s'])} requests/s."


def ceiling_blocks(ceiling: Row) -> Iterator[Block]:
    unit, steps = ceiling["unit"], ceiling["steps"]
    peak, clean = ceiling["throughput_peak"], ceiling["highest_without_errors"]
    yield Text(headline(ceiling), "good" if ceiling["verdict"] == "pass" else "bad")
    for gap in dict.fromkeys(gap for step in steps for gap in step["generator"]["gaps"]):
        yield Text(f"Records are missing: {gap}.", "warn")
    advice = f"{ceiling['concurrency_per_replica']} per replica, counting {count(ceiling['replicas'] or 1, 'replica')}"
    facts = [
        [
            "Highest load without errors",
            f"{load_words(clean[unit], unit)}, at a p95 of {ms(clean['p95_ms'])}" if clean else "none",
        ],
        [
            "Throughput peak",
            f"{number(peak['output_tokens_per_s'])} tokens/s at {load_words(peak[unit], unit)}" if peak else "unknown",
        ],
        [
            "More load gives less",
            f"past {load_words(ceiling['falls_after'], unit)}" if ceiling["falls_after"] else "not seen",
        ],
        ["Recommended concurrency", advice if ceiling["concurrency_per_replica"] else "unknown"],
        *(headroom_rows(ceiling, ceiling["headroom"]) if ceiling["headroom"] else ()),
        ["Ended by", ceiling["ended_by"]],
    ]
    yield Table(None, facts)
    yield Heading("Steps")
    header = [unit, "tokens/s", "per user", "ok/s", "TTFT p95", "latency p95", "failed", "requests", "verdict"]
    yield Table(header, [_step_row(step, unit) for step in steps])
    yield from charts.ceiling_charts({"": ceiling})


def _step_row(step: Row, unit: str) -> list[str]:
    return [
        *(number(step[key]) for key in (unit, "output_tokens_per_s", "user_tokens_per_s", "requests_per_s")),
        *(ms(step[key]["p95"]) for key in ("ttft_ms", "latency_ms")),
        percent(step["error_share"]),
        number(step["requests"]),
        f"{step['verdict']} ({step['why']})" if step["why"] else step["verdict"],
    ]


def ceiling_document(ceiling: Row) -> Document:
    run = ceiling["run"]
    blocks = [*simulated_label(run["simulated"]), *ceiling_blocks(ceiling)]
    return Document(f"Ceiling: {run['name'] or run['run_id']}", describe(run), blocks)
