"""The tabs that we add to Locust's web UI, as its `extended_*` template arguments and rows."""

import itertools
from collections import deque
from typing import Any

from dashboards.live import METRICS, PERCENTS, LiveStats, Tally, tokens_between
from reports.words import ms, number, percent
from telemetry.records import OUTCOMES, Sample

_TABS = {
    "llm": ("LLM", {"label": "Figure", "recent": "Last 30 s", "whole": "Whole run"}),
    "replicas": (
        "Replicas",
        {"label": "Replica", "running": "Running", "waiting": "Waiting", "kv": "KV use"}
        | {"tokens": "Tokens/s (30 s)", "share": "Share (30 s)", "whole": "Share (whole run)"},
    ),
    "slo": ("SLO", {"label": "Objective", "recent": "Last 30 s", "whole": "Whole run"}),
}
_LABELS = {"ttft": "TTFT", "tpot": "Time per token", "latency": "Latency"}


def template_arguments() -> dict[str, Any]:
    return {
        "extended_tabs": [{"key": key, "title": title} for key, (title, _) in _TABS.items()],
        "extended_tables": [
            {"key": key, "structure": [{"key": name, "title": title} for name, title in columns.items()]}
            for key, (_, columns) in _TABS.items()
        ],
    }


def extended_stats(stats: LiveStats) -> list[dict[str, Any]]:
    recent, whole = stats.tallies()
    columns = _column(stats, recent, True), _column(stats, whole, False)
    slos = [{"label": s.text, "recent": recent.slo_status(s), "whole": whole.slo_status(s)} for s in stats.slos]
    rows = {
        "llm": [{"label": name, "recent": columns[0][name], "whole": columns[1][name]} for name in columns[0]],
        "replicas": _replicas(stats) or [{"label": "None. Name them under Replicas in the start form."}],
        "slo": slos or [{"label": "None. Set one in the start form."}],
    }
    return [{"key": key, "data": data} for key, data in rows.items()]


def warning(stats: LiveStats) -> str:
    reasons = "; ".join(stats.tallies()[0].strain_reasons())
    return reasons and f"The load generator is the limit, not the server: {reasons}."


def _column(stats: LiveStats, tally: Tally, recent: bool) -> dict[str, str]:
    heading = " / ".join(f"p{p}" for p in PERCENTS)
    return {
        **{f"{_LABELS[metric]} {heading}": " / ".join(map(ms, tally.percentiles_ms(metric))) for metric in METRICS},
        "Output tokens/s": number(stats.per_s(tally.counts["tokens"], recent)),
        "Requests/s": number(stats.per_s(tally.outcomes.total(), recent)),
        "In flight now": number(stats.in_flight),
        "Outcomes": ", ".join(f"{number(tally.outcomes[o])} {o}" for o in OUTCOMES if tally.outcomes[o]) or "none yet",
        "Generator": "THE LIMIT" if tally.strain_reasons() else "keeping up",
    }


def _replicas(stats: LiveStats) -> list[dict[str, str]]:
    direct = {name: samples for name, samples in stats.replicas.items() if name not in stats.proxied}
    rates = {name: _tokens_per_s(samples) for name, samples in direct.items()}
    total, whole = sum(filter(None, rates.values())), sum(stats.replica_tokens[name] for name in direct)
    return [
        {
            "label": name,
            "running": "down" if samples[-1].healthy is False else number(samples[-1].running),
            "waiting": number(samples[-1].waiting),
            "kv": percent(samples[-1].kv_used_share),
            "tokens": number(rate := rates[name]),
            "share": percent(rate / total if total and rate is not None else None),
            "whole": percent(stats.replica_tokens[name] / whole if whole else None),
        }
        for name, samples in direct.items()
        if samples[-1].memory_total_bytes is None
    ] + [{"label": f"{name} is a proxy, not one replica"} for name in sorted(stats.proxied)]


def _tokens_per_s(samples: deque[Sample]) -> float | None:
    steps = [
        (tokens, b.ts - a.ts) for a, b in itertools.pairwise(samples) if (tokens := tokens_between(a, b)) is not None
    ]
    return sum(tokens for tokens, _ in steps) / sum(span_s for _, span_s in steps) if steps else None
