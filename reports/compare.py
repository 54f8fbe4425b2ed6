"""Two runs or two ceilings, side by side."""

import json
from collections.abc import Iterator

from reports import charts, comparison
from reports.ceiling import ceiling_of, load_words
from reports.comparison import SHARES
from reports.document import TONES, Block, Document, Heading, Table, Text
from reports.summary import simulated_label
from reports.words import listed, ms, number, percent, span
from telemetry.errors import BadInput
from telemetry.figures.blocks import cut_into_blocks
from telemetry.figures.generator import generator
from telemetry.figures.outages import outages
from telemetry.figures.scope import Scope
from telemetry.figures.summary import describe_run
from telemetry.records import Run
from telemetry.store.db import Db, Row
from telemetry.units import from_iso

LABELS = {
    "latency_ms.p50": "Latency p50",
    "latency_ms.p95": "Latency p95",
    "ttft_ms.p50": "TTFT p50",
    "ttft_ms.p95": "TTFT p95",
    "output_tokens_per_s": "Output tokens/s",
    "error_share": "Failed",
    "stalled_share": "Hanging at the stop",
    "valid_tool_calls": "Valid tool calls",
    "expected_tool": "Expected tool picked",
    "downtime_s": "Downtime",
    "ceiling": "Ceiling",
}
_SENTENCES = {
    "worse": "B is worse than A",
    "better": "B is better than A",
    "same": "No difference that matters between A and B",
    "unknown": "Unknown: the data cannot tell whether B differs from A",
}


def compare_runs(db: Db, a: Run, b: Run, min_change: float = comparison.MIN_CHANGE) -> Row:
    if (a.source == "ceiling") != (b.source == "ceiling"):
        raise BadInput("One of these is a ceiling and the other is not. Compare two runs, or two ceilings.")
    differing, scopes = comparison.differing_settings(a, b), [Scope.of(a), Scope.of(b)]
    warnings, metrics, level = [], [], None
    if workload := [key for key in (*comparison.WORKLOAD, "source") if key in differing]:
        warnings.append(
            f"The workloads differ ({listed(workload)}), so a change may come from the traffic, not the server."
        )
    ceilings = [ceiling_of(db, run) for run in (a, b)] if a.source == "ceiling" else None
    if ceilings:
        metrics.append(comparison.ceiling_change(ceilings[0], ceilings[1], min_change))
        if sorted((a.settings or {})["slo"]) != sorted((b.settings or {})["slo"]):
            warnings.append("The SLOs differ, so the two ceilings answer different questions and are not judged.")
            metrics[0]["verdict"] = None
        level, scopes = _common_step(ceilings, scopes)
    # Under open load, or real traffic, throughput follows the demand.
    closed = all((run.settings or {}).get("load_model") == "users" for run in (a, b)) and not workload
    if scopes:
        blocks = [cut_into_blocks(db, scope) for scope in scopes]
        metrics += comparison.changes(blocks[0], blocks[1], min_change, judge_throughput=closed)
        metrics.append(comparison.downtime_change(*(outages(db, scope) for scope in scopes)))
    limited = [name for name, scope in zip("AB", scopes, strict=False) if generator(db, scope)["limited"]]
    warnings += [f"Run {name} was generator-limited, so its figures are not the server's." for name in limited]
    measured = any(metric["metric"] == "error_share" for metric in metrics) or bool(ceilings and metrics[0]["change"])
    return {
        "verdict": comparison.overall(metrics) if measured and not limited else "unknown",
        "measured": measured and not limited,
        "a": describe_run(a),
        "b": describe_run(b),
        "metrics": metrics,
        "min_change": min_change,
        "confidence": comparison.CONFIDENCE,
        "compared_at": level,
        "settings_that_differ": differing,
        "warnings": warnings,
        "ceilings": ceilings,
    }


def _common_step(ceilings: list[Row], scopes: list[Scope]) -> tuple[str | None, list[Scope]]:
    """The highest level that both ran, up to the higher of the two ceilings."""
    unit, most = ceilings[0]["unit"], max(ceiling["ceiling"] or 0 for ceiling in ceilings)
    by_level = [{step.get(unit): step for step in ceiling["steps"]} for ceiling in ceilings]
    common = sorted(level for level in by_level[0].keys() & by_level[1].keys() if level)
    if not common:
        return None, []
    level = max((level for level in common if level <= most), default=common[0])
    spans = [(from_iso(steps[level]["start"]), from_iso(steps[level]["end"])) for steps in by_level]
    return load_words(level, unit), [scope.within(*span) for scope, span in zip(scopes, spans, strict=True)]


def value_words(metric: str, value: float | None) -> str:
    if metric in SHARES:
        return percent(value)
    return ms(value) if "_ms" in metric else span(value) if metric == "downtime_s" else number(value)


def change_words(metric: str, change: float | None) -> str:
    if change is None:
        return ""
    if metric == "downtime_s":
        return f"{change:+.1f} s"
    return f"{change * 100:+.1f}{' points' if metric in SHARES else '%'}"


def compare_document(result: Row) -> Document:
    names = {side: " ".join(filter(None, (result[side]["name"], result[side]["run_id"]))) for side in "ab"}
    verdict, metrics = result["verdict"], result["metrics"]
    deciding = ", ".join(LABELS[m["metric"]] for m in metrics if m["verdict"] == verdict in ("worse", "better"))
    blocks: list[Block] = [
        *simulated_label(result["a"]["simulated"] or result["b"]["simulated"]),
        Text(f"{_SENTENCES[verdict]}{f': {deciding}' if deciding else ''}.", TONES.get(verdict, "plain")),
        *(Text(warning, "warn") for warning in result["warnings"]),
    ]
    if result["compared_at"]:
        blocks.append(Text(f"Apart from the ceiling, the figures are those at {result['compared_at']}."))
    rows = [
        [
            LABELS[name := metric["metric"]],
            *(value_words(name, metric[side]) for side in "ab"),
            change_words(name, metric["change"]),
            " to ".join(change_words(name, edge) for edge in metric["interval"] or ()) or "too little data",
            metric["verdict"] or "not judged",
        ]
        for metric in metrics
    ]
    blocks.append(Table(["", "A", "B", "change", f"{percent(result['confidence'])} interval", "verdict"], rows))
    blocks.append(Text(f"Changes under {percent(result['min_change'])} are ignored. Longer runs narrow the intervals."))
    if result["ceilings"]:
        blocks += charts.ceiling_charts(dict(zip("AB", result["ceilings"], strict=True)))
    elif relative := [m for m in metrics if m["interval"] and m["metric"] not in (*SHARES, "downtime_s")]:
        blocks.append(charts.change_chart({LABELS[m["metric"]]: m for m in relative}))
    if differing := result["settings_that_differ"]:
        settings = [row for key, pair in differing.items() for row in _setting_rows(key, *pair)]
        blocks += [Heading("Settings that differ"), Table(["", "A", "B"], settings)]
    return Document("Comparison", f"A: {names['a']} | B: {names['b']}", blocks)


def _setting_rows(key: str, a: object, b: object) -> Iterator[list[str]]:
    """Of a mix or of stages, only the parts that differ."""
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        for index, pair in enumerate(zip(a, b, strict=True)):
            yield from _setting_rows(f"{key}[{index}]", *pair)
    elif isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        for name in a:
            yield from _setting_rows(f"{key}.{name}", a[name], b[name])
    elif a != b:
        yield [key, *("not set" if v is None else v if isinstance(v, str) else json.dumps(v)[:200] for v in (a, b))]
