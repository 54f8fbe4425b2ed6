"""Rewrites results that have no version as those of version 1. It is part of a migration, so it never changes.

Such a result is the JSON that `--json` printed: flat, with phrases where version 1 has codes. This works on plain JSON
and knows none of today's structs, so that they are free to change.
"""

import re
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    from telemetry.store.db import Db

JsonObject = dict[str, Any]

_SOURCES = {
    "service times; debounce and network count as waiting": "service_times",
    "the replicas' own gauges, read once a second": "replica_gauges",
    "the replicas' own gauges, read too seldom to show a brief peak": "replica_gauges_seldom",
    "the servers' own logs, which have no counters": "server_logs",
    "each replica's own counters": "replica_counters",
    "the requests' backend": "request_backends",
    "the server's own queue_depth, which stays 0 until more than 16 clients wait": "fpga_queue_depth",
    "the server's own gauge, read once a second": "fpga_gauge_by_second",
    "the server's own gauge, read once a rollup": "fpga_gauge_by_rollup",
    "the server's own count, which starts again at each restart": "fpga_visitor_count",
    "its per-second log; tokens are summed from its rates": "fpga_log",
    "between its first and last stats frames": "fpga_stats",
    "its rollups, which lose a window at a restart": "fpga_rollups",
}
_SLO_REASONS = {
    "the generator was the limit": "generator_limited",
    "no samples": "no_samples",
    "no request has a {metric}": "not_measured",
    "most requests have no {metric}": "mostly_unmeasured",
    "failed or unfinished requests fill the percentile": "filled_by_failures",
    "requests were hanging at the stop": "hanging",
    "records are missing": "records_missing",
    "nothing is being answered now": "unanswered_now",
}
_STEP_REASONS = {
    "the generator was the limit": "generator_limited",
    "records are missing": "records_missing",
    "sustained errors": "sustained_errors",
    "requests hung": "hung",
    "the queue was still growing": "growing_queue",
    "too short": "too_short",
}
_SEARCH_ENDS = {
    "the last of the steps": "last_step",
    "confirmed": "confirmed",
    "the cap": "cap",
    "throughput stopped growing": "throughput_levelled",
    "no level met the SLO": "no_level_passed",
    "sustained errors": "sustained_errors",
    "a step in which requests hung": "hung",
    "a step in which nothing came back": "no_output",
    "the generator": "generator",
    "an SLO that could not be judged": "slo_unknown",
    "too many steps": "too_many_steps",
    "an interrupt": "interrupt",
}
_SHARES = ("error_share", "stalled_share")
_TIMINGS = ("ttft_ms", "latency_ms", "tpot_ms", "max_gap_ms", "wait_ms")
_PEAKS = (
    "worst_window", "worst_window_min20", "worst_error_window", "peak_requests_per_s", "peak_in_flight",
    "peak_inferences", "queue_empty_share", "peak_connections", "busiest_half_hour", "heaviest_burst",
)  # fmt: skip
_TOTALS = (
    "start", "end", "duration_s", "requests", "outcomes", "failed", "unanswered", "stalled", "output_tokens",
    "prompt_tokens", "requests_with_estimated_tokens", "cached_share", "sent_per_s", "requests_per_s",
    "output_tokens_per_s",
)  # fmt: skip
_UNCHANGED_FIGURES = (
    "by_client", "by_model", "errors", "still_open", "typing", "agents", "prompts", "replies", "unread_posts", "gpus",
    "joules_per_output_token", "hidden_failures", "drift",
)  # fmt: skip
_UNCHANGED_IN_A_STEP = (
    "start", "end", "duration_s", "requests_per_s", "output_tokens_per_s", "user_tokens_per_s", "mean_in_flight",
    "verdict", "too_short", "sustained_errors",
)  # fmt: skip
_MORE_IS_BETTER = ("output_tokens_per_s", "ceiling", "valid_tool_calls", "expected_tool")
_NIGHTLY_SHARES = (*_SHARES, "valid_tool_calls", "expected_tool")
_LEAST_CHANGE, _LEAST_SHARE_CHANGE, _BASELINE_NIGHTS = 0.10, 0.01, 14


def give_results_a_version(db: "Db") -> None:
    nights: list[JsonObject] = []
    for row, kind, text in db.tuples("SELECT rowid, kind, figures FROM results WHERE version IS NULL ORDER BY ts"):
        kept = msgspec.json.decode(text)
        match kind:
            case "step":
                kept = _step(kept)
            case "search":
                kept = {"ended_by": _SEARCH_ENDS[kept["ended_by"]]}
            case "pruned":
                kept = {"report": _report(kept) if kept else None}
            case "night":
                nights.append(kept := _night(kept, nights))
        db.execute(
            "UPDATE results SET figures = ?, version = 1 WHERE rowid = ?", msgspec.json.encode(kept).decode(), row
        )


def _only(kept: JsonObject, keys: Sequence[str]) -> JsonObject:
    return {key: kept[key] for key in keys if key in kept}


def _step(kept: JsonObject) -> JsonObject:
    unit = "users" if "users" in kept else "rate"
    return _only(kept, _UNCHANGED_IN_A_STEP) | {
        "unit": unit,
        "level": kept[unit],
        "figures": _figures(kept),
        "slos": list(map(_slo_result, kept["slos"])),
        "reason": _STEP_REASONS.get(kept["why"]),
    }


def _report(kept: JsonObject) -> JsonObject:
    return _only(kept, ("goodput", "notes")) | {"figures": _figures(kept), "slos": list(map(_slo_result, kept["slos"]))}


def _slo_result(kept: JsonObject) -> JsonObject:
    phrase = re.sub(r"(?<=^no request has a ).*|(?<=^most requests have no ).*", "{metric}", kept["why"] or "")
    counts = _only(kept, ("verdict", "value", "samples", "missed", "open_past_limit", "oldest_open_ms"))
    return counts | {"rule": kept["slo"], "reason": _SLO_REASONS.get(phrase)}


def _figures(kept: JsonObject) -> JsonObject:
    generator, replicas, server_totals = kept["generator"], kept["replicas"], kept["server_totals"]
    if replicas:
        source = _SOURCES[replicas["source"]]
        each = [
            replica | {"readings": replica if source == "replica_counters" else None} for replica in replicas["each"]
        ]
        replicas = replicas | {"source": source, "each": each}
    return (
        _only(kept, _UNCHANGED_FIGURES)
        | _totals_and_peaks(kept)
        | {
            "by_kind": {kind: _totals_and_peaks(part) for kind, part in kept.get("by_kind", {}).items()},
            "generator": generator | {"health": None if generator["limited"] is None else generator},
            "replicas": replicas,
            "server_totals": server_totals and server_totals | {"source": _SOURCES[server_totals["source"]]},
        }
    )


def _totals_and_peaks(kept: JsonObject) -> JsonObject:
    shares, timings = {key: kept.get(key) for key in _SHARES}, {key: kept.get(key, {}) for key in _TIMINGS}
    sources = {figure: _SOURCES[phrase] for figure, phrase in kept.get("sources", {}).items()}
    return {
        "totals": _only(kept, _TOTALS) | {"shares": shares, "timings": timings},
        "peaks": _only(kept, _PEAKS) | {"sources": sources},
    }


def _night(kept: JsonObject, earlier: Sequence[JsonObject]) -> JsonObject:
    """Its news was kept as sentences, if at all."""
    news = kept.pop("news", None)
    if news is None and kept["verdict"] != "pass":
        kept["changes"] = _worsenings(kept, earlier)
        news = [] if kept["changes"] or kept.get("problem") else ["The reason was not kept. See its run"]
    return kept | {"remarks": [line for line in news or () if line != kept.get("problem")]}


def _worsenings(night: JsonObject, earlier: Sequence[JsonObject]) -> list[JsonObject]:
    """Against the median of its baseline, by the default limits."""
    own = [one for one in earlier if (one["name"], one["key"]) == (night["name"], night["key"])]
    since = max((index for index, one in enumerate(own) if one["reset"]), default=0)
    baseline = [one["values"] for one in own[since:] if one["baseline"]][-_BASELINE_NIGHTS:]
    found = []
    for key, value in night["values"].items():
        if not (values := [one[key] for one in baseline if key in one]):
            continue
        usual, is_share = statistics.median(values), key in _NIGHTLY_SHARES
        change = value - usual if is_share else value / usual - 1 if usual else 0
        limit = _LEAST_SHARE_CHANGE if is_share else _LEAST_CHANGE
        if (-change if key in _MORE_IS_BETTER else change) > limit:
            figures = {"value": value, "baseline": usual, "change": change, "limit": limit, "nights": len(values)}
            found.append({"metric": key, "verdict": "worse", **figures})
    return found
