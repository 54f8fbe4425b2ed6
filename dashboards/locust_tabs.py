"""The tabs that we add to Locust's web UI, as its `extended_*` template arguments and rows."""

from typing import Any

from reports.analysis.live import LiveStats
from reports.analysis.slo_verdict import worst_of
from reports.documents.phrases import TONES, slo_measure
from reports.words import ms, number, percent, span
from telemetry.live.tally import LIVE_TIMINGS, PERCENTS, Tally
from telemetry.records import Outcome
from telemetry.results import SloResult
from telemetry.units import ratio

_TABS = {
    "llm": ("LLM", {"label": "Figure", "recent": "Last 30 s", "whole": "Whole run"}),
    "replicas": (
        "Replicas",
        {"label": "Replica", "running": "Running", "waiting": "Waiting", "kv": "KV use"}
        | {"tokens": "Tokens/s (30 s)", "share": "Share (30 s)", "whole": "Share (whole run)"},
    ),
    "slo": ("SLO", {"label": "Objective", "recent": "Last 30 s", "whole": "Whole run"}),
}


def template_arguments() -> dict[str, Any]:
    return {
        "extended_tabs": [{"key": key, "title": title} for key, (title, _) in _TABS.items()],
        "extended_tables": [
            {"key": key, "structure": [{"key": name, "title": title} for name, title in columns.items()]}
            for key, (_, columns) in _TABS.items()
        ],
    }


def extended_stats(stats: LiveStats) -> list[dict[str, Any]]:
    columns = _column(stats, stats.tallies()[0], True), _column(stats, stats.measured(), False)
    slos = [
        {"label": whole.slo.text, "recent": _slo_cell(recent), "whole": _slo_cell(whole)}
        for recent, whole in zip(stats.slo_results(recent=True), stats.slo_results(recent=False), strict=True)
    ]
    rows = {
        "llm": [{"label": name, "recent": columns[0][name], "whole": columns[1][name]} for name in columns[0]],
        "replicas": _replicas(stats) or [{"label": "None. Name them under Replicas in the start form."}],
        "slo": slos or [{"label": "None. Set one in the start form."}],
    }
    return [{"key": key, "data": data} for key, data in rows.items()]


def status(stats: LiveStats) -> list[dict[str, str]]:
    """What our bar says of the run, each part with its tone."""
    if not stats.run:
        return []
    parts = [(f"{stats.run.title}: {stats.run.status}, {span(round(stats.elapsed_s))}", "plain")]
    parts += [(f"{number(stats.in_flight)} in flight", "plain")] * stats.is_running
    if verdict := worst_of(result.verdict for result in stats.slo_results(recent=False)):
        parts.append((f"SLOs: {verdict}", TONES[verdict]))
    return [{"text": text, "tone": tone} for text, tone in parts]


def _slo_cell(result: SloResult) -> str:
    """Our script colours a cell by its first word."""
    return f"{result.verdict.upper()}: {slo_measure(result, is_live=True)}"


def _column(stats: LiveStats, tally: Tally, recent: bool) -> dict[str, str]:
    heading = " / ".join(f"p{p}" for p in PERCENTS)
    return {
        **{
            f"{timing.short_label or timing.label} {heading}": " / ".join(map(ms, tally.percentiles_ms(timing)))
            for timing in LIVE_TIMINGS
        },
        "Output tokens/s": number(stats.per_s(tally.output_tokens, recent)),
        "Requests/s": number(stats.per_s(tally.outcomes.total(), recent)),
        "In flight now": number(stats.in_flight),
        "Outcomes": ", ".join(f"{number(tally.outcomes[o])} {o}" for o in Outcome if tally.outcomes[o]) or "none yet",
        "Generator": "THE LIMIT" if tally.health.limits() else "keeping up",
    }


def _replicas(stats: LiveStats) -> list[dict[str, str]]:
    replicas = {name: each for name, each in stats.replicas.items() if each.latest.memory_total_bytes is None}
    all_per_s = sum(replica.recent_tokens_per_s or 0 for replica in replicas.values())
    all_tokens = sum(replica.output_tokens for replica in replicas.values())
    return [
        {
            "label": name,
            "running": "down" if replica.is_up is False else number(replica.latest.running),
            "waiting": number(replica.latest.waiting),
            "kv": percent(replica.latest.kv_used_share),
            "tokens": number(replica.recent_tokens_per_s),
            "share": percent(ratio(replica.recent_tokens_per_s, all_per_s)),
            "whole": percent(ratio(replica.output_tokens, all_tokens)),
        }
        for name, replica in replicas.items()
    ] + [{"label": f"{name} is a proxy, not one replica"} for name in sorted(stats.proxied)]
