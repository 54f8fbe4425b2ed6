"""The tabs that we add to Locust's web UI, as its `extended_*` template arguments and rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reports.analysis.live import LiveStats
from reports.analysis.slo_verdict import worst_of
from reports.documents.phrases import TONES, slo_measure
from reports.words import ms, number, percent, span
from telemetry.live.tally import LIVE_TIMINGS, PERCENTS, Tally
from telemetry.metrics import Timing
from telemetry.records import Outcome
from telemetry.results import SloResult, Verdict
from telemetry.units import ratio

Cells = dict[str, dict[str, str]]  # by tab and row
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


def extended_stats(stats: LiveStats, reported: Cells | None) -> list[dict[str, Any]]:
    """Once a run has ended, the whole run's figures are only ever its report's."""
    recent_cells = _column(stats, stats.tallies()[0], recent=True)
    whole_cells = _column(stats, stats.measured(), recent=False)
    slos = [
        {"label": whole.slo.text, "recent": slo_cell(recent, is_live=True), "whole": slo_cell(whole, is_live=True)}
        for recent, whole in zip(stats.slo_results(recent=True), stats.slo_results(recent=False), strict=True)
    ]
    rows = {
        "llm": [{"label": name, "recent": cell, "whole": whole_cells[name]} for name, cell in recent_cells.items()],
        "replicas": _replicas(stats) or [{"label": "None. Name them under Replicas in the start form."}],
        "slo": slos or [{"label": "None. Set one in the start form."}],
    }
    if stats.run and not stats.is_running:
        for key, tab_rows in rows.items():
            reported_cells = (reported or {}).get(key, {})
            for row in tab_rows:
                if "whole" in row:
                    row["whole"] = reported_cells.get(row["label"], "see the report")
    return [{"key": key, "data": data} for key, data in rows.items()]


def status(stats: LiveStats, is_stopping: bool, reported: Verdict | None) -> list[dict[str, str]]:
    """What our bar says of the run, each part with its tone."""
    if not stats.run:
        return []
    state = "stopping" if is_stopping and stats.is_running else stats.run.status
    parts, verdict = [(f"{stats.run.title}: {state}, {span(round(stats.elapsed_s))}", "plain")], reported
    if stats.is_running:
        parts.append((f"{number(stats.in_flight)} in flight", "plain"))
        verdict = worst_of(result.verdict for result in stats.slo_results(recent=False))
    if verdict:
        parts.append((f"SLOs: {verdict}", TONES[verdict]))
    return [{"text": text, "tone": tone} for text, tone in parts]


def slo_cell(result: SloResult, is_live: bool) -> str:
    """Our script colours a cell by its first word."""
    return f"{result.verdict.upper()}: {slo_measure(result, is_live)}"


@dataclass
class LlmColumn:
    percentiles_ms: Callable[[Timing], Sequence[float | None]]
    output_tokens_per_s: float | None
    requests_per_s: float | None
    in_flight: int
    outcomes: Mapping[Outcome, int]
    is_limited: bool

    @property
    def cells(self) -> dict[str, str]:
        heading = " / ".join(f"p{p}" for p in PERCENTS)
        outcomes = (f"{number(self.outcomes[o])} {o}" for o in Outcome if self.outcomes.get(o))
        return {
            **{
                f"{timing.short_label or timing.label} {heading}": " / ".join(map(ms, self.percentiles_ms(timing)))
                for timing in LIVE_TIMINGS
            },
            "Output tokens/s": number(self.output_tokens_per_s),
            "Requests/s": number(self.requests_per_s),
            "In flight now": number(self.in_flight),
            "Outcomes": ", ".join(outcomes) or "none yet",
            "Generator": "THE LIMIT" if self.is_limited else "keeping up",
        }


def _column(stats: LiveStats, tally: Tally, recent: bool) -> dict[str, str]:
    rates = stats.per_s(tally.output_tokens, recent), stats.per_s(tally.outcomes.total(), recent)
    return LlmColumn(tally.percentiles_ms, *rates, stats.in_flight, tally.outcomes, bool(tally.health.limits())).cells


def _replicas(stats: LiveStats) -> list[dict[str, str]]:
    replicas = {name: each for name, each in stats.replicas.items() if each.latest.memory_total_bytes is None}
    all_per_s = sum(replica.recent_tokens_per_s or 0 for replica in replicas.values())
    all_tokens = sum(replica.measured_tokens for replica in replicas.values())
    return [
        {
            "label": name,
            "running": "down" if replica.is_up is False else number(replica.latest.running),
            "waiting": number(replica.latest.waiting),
            "kv": percent(replica.latest.kv_used_share),
            "tokens": number(replica.recent_tokens_per_s),
            "share": percent(ratio(replica.recent_tokens_per_s, all_per_s)),
            "whole": percent(ratio(replica.measured_tokens, all_tokens)),
        }
        for name, replica in replicas.items()
    ] + [{"label": f"{name} is a proxy, not one replica"} for name in sorted(stats.proxied)]
