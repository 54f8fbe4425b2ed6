"""A run's headline figures."""

from collections.abc import Iterator

from reports.analysis.report import Report
from reports.blocks import Tile, Tone
from reports.documents.ceiling import ceiling_level
from reports.documents.peaks import window_text
from reports.documents.phrases import TONES
from reports.words import count, ms, number, percent, span
from telemetry.results import Verdict


def verdict_tile(report: Report) -> Tile:
    if ceiling := report.ceiling:
        return Tile("Ceiling", ceiling_level(ceiling), TONES[ceiling.verdict], ceiling.verdict)
    verdict = (report.grid or report.check or report.run_verdict).verdict
    if verdict is None:
        return Tile("Verdict", "none", note="no SLO was set")
    met = sum(result.verdict is Verdict.PASS for result in report.slos)
    note = f"{met} of {count(len(report.slos), 'SLO')} met" if report.slos else ""
    return Tile("Verdict", verdict.upper(), TONES[verdict], note)


def figure_tiles(report: Report) -> Iterator[Tile]:
    totals, replicas = report.figures.totals, report.figures.replicas
    if totals.requests:
        yield Tile("Requests", number(totals.requests), note=f"in {span(totals.duration_s)}")
        note = count(totals.failed, "request")
        tone: Tone = "plain"
        if totals.stalled:
            note += f", and {number(totals.stalled)} left hanging"
            tone = "warn"
        if totals.failed:
            tone = "bad"
        yield Tile("Failed", percent(totals.error_share), tone, note)
    for label, spread in (("First token p95", totals.ttft_ms), ("Whole reply p95", totals.latency_ms)):
        if spread.count:
            yield Tile(label, ms(spread.p95), note=f"median {ms(spread.p50)}")
    if worst := report.figures.peaks.worst_window:
        yield Tile("Worst 30 s p95", window_text(ms(worst.p95_ms), worst), note=count(worst.requests, "request"))
    if totals.output_tokens_per_s is not None:
        yield Tile("Output tokens/s", number(totals.output_tokens_per_s))
    elif replicas and replicas.sum.output_tokens_per_s is not None:
        yield Tile("Output tokens/s", number(replicas.sum.output_tokens_per_s), note="by the replicas' own count")
