"""The tabs that we add to Locust's web UI, as its `extended_*` template arguments and rows."""

from typing import Any

from dashboards.live import LIVE_TIMINGS, PERCENTS, LiveStats, Tally
from reports.documents.generator import generator_reasons
from reports.words import ms, number, percent
from telemetry.records import Outcome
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
    recent, whole = stats.tallies()
    columns = _column(stats, recent, True), _column(stats, whole, False)
    slos = [{"label": s.text, "recent": recent.slo_verdict(s), "whole": whole.slo_verdict(s)} for s in stats.slos]
    rows = {
        "llm": [{"label": name, "recent": columns[0][name], "whole": columns[1][name]} for name in columns[0]],
        "replicas": _replicas(stats) or [{"label": "None. Name them under Replicas in the start form."}],
        "slo": slos or [{"label": "None. Set one in the start form."}],
    }
    return [{"key": key, "data": data} for key, data in rows.items()]


def warning(stats: LiveStats) -> str:
    reasons = "; ".join(generator_reasons(stats.tallies()[0].health))
    return reasons and f"The load generator is the limit, not the server: {reasons}."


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
            "running": "down" if replica.latest.healthy is False else number(replica.latest.running),
            "waiting": number(replica.latest.waiting),
            "kv": percent(replica.latest.kv_used_share),
            "tokens": number(replica.recent_tokens_per_s),
            "share": percent(ratio(replica.recent_tokens_per_s, all_per_s)),
            "whole": percent(ratio(replica.output_tokens, all_tokens)),
        }
        for name, replica in replicas.items()
    ] + [{"label": f"{name} is a proxy, not one replica"} for name in sorted(stats.proxied)]
