"""A finished run's figures for Locust's tabs. They are made in the command, since Locust's process has no store."""

from dashboards.locust_tabs import Cells, LlmColumn, slo_cell
from reports.analysis.report import Report
from reports.words import percent
from telemetry.live.tally import PERCENTS


def reported_cells(report: Report) -> Cells:
    totals, replicas = report.figures.totals, report.figures.replicas
    column = LlmColumn(
        percentiles_ms=lambda timing: [getattr(totals.timings[timing.key], f"p{p}") for p in PERCENTS],
        output_tokens_per_s=totals.output_tokens_per_s,
        requests_per_s=totals.requests_per_s,
        in_flight=0,
        outcomes=totals.outcomes,
        is_limited=bool(report.figures.generator.limited),
    )
    return {
        "llm": column.cells,
        "replicas": {one.replica: percent(one.share) for one in replicas.each} if replicas else {},
        "slo": {result.slo.text: slo_cell(result, is_live=False) for result in report.slos},
    }
