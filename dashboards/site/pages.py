"""The dashboard's pages, made of the reports' own queries, charts and blocks."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from reports.analysis.capacity.stored import stored_ceiling
from reports.analysis.diagnosis.postmortem import diagnose
from reports.analysis.grid import stored_grid
from reports.analysis.report import run_report, stored_run_verdict
from reports.analysis.trends import TREND_NIGHTS, stored_nights
from reports.blocks import Block, Bullets, Chart, Document, Heading, Link, Table, Text
from reports.charts.panels import event_marks, run_charts
from reports.charts.results import trend_charts
from reports.documents.ceiling import ceiling_blocks
from reports.documents.grid import grid_blocks
from reports.documents.phrases import describe, simulated_label
from reports.documents.postmortem.document import marks_of
from reports.documents.postmortem.sentences import incident_sentence
from reports.documents.report import caveats, report_blocks, report_document
from reports.render.svg import to_svg
from reports.words import clock, moment, ms
from telemetry.figures.scope import Scope, is_pruned
from telemetry.figures.series import Series, extent, noted_events
from telemetry.figures.totals import slowest_requests
from telemetry.records import Request, Run, RunSource, RunStatus
from telemetry.store.access import list_runs
from telemetry.store.db import Db

LISTED_RUNS = 100
PEAKS_AT_ONCE_ROWS = 250_000
_SHOWN_CEILINGS, _SHOWN_INCIDENTS, _SHOWN_NIGHTS = 6, 5, 7


def matching_runs(db: Db, search: str) -> list[Run]:
    def text(run: Run) -> str:
        tags = (f"{key}={value}" for key, value in (run.tags or {}).items())
        return " ".join(filter(None, (run.run_id, run.name, run.target, run.scenario, run.source, *tags))).lower()

    return [run for run in list_runs(db) if all(word in text(run) for word in search.lower().split())]


def verdict_cell(db: Db, run: Run) -> str:
    if run.status is RunStatus.RUNNING:
        return run.status
    if run.source is RunSource.CEILING:
        return stored_ceiling(db, run).verdict
    text = stored_run_verdict(db, run).verdict or "no SLO"
    text = f"{text}, rows pruned" if is_pruned(db, Scope.of(run)) else text
    return text if run.status is RunStatus.FINISHED else f"{text}, {run.status}"


def run_page(db: Db, run: Run, scope: Scope, findings: bool, width_px: int) -> Document:
    """`findings`, and a large run's peaks with them, take longer, so a browser asks for them once the rest is shown."""
    span_s, zoomed = extent(db, scope), scope != Scope.of(run)
    page = Document(run.title, describe(run))
    if span_s is None:
        nothing = "Nothing was recorded in this span." if zoomed else "Nothing has been recorded yet."
        pruned = is_pruned(db, scope)
        page.blocks = [Text("The rows of this span were pruned." if pruned else nothing)]
        if pruned and not zoomed:
            page.blocks = report_document(run_report(db, run, scope)).blocks
        return page
    if zoomed:
        span_s = (scope.since_s or span_s[0], scope.until_s or span_s[1])
    diagnosis = diagnose(db, [run], scope) if findings else None
    marks = marks_of(diagnosis) if diagnosis else event_marks(noted_events(db, scope))
    rows_read = sum(db.value(f"SELECT count(*) FROM {scope.table(table)}") for table in ("requests", "samples"))
    is_small = rows_read <= PEAKS_AT_ONCE_ROWS
    with ThreadPoolExecutor(1) as helper:  # drawing takes one core, and the figures the rest
        charts = [helper.submit(_drawn, chart, width_px) for chart in run_charts(Series(db, scope, *span_s), marks)]
        report = diagnosis.report if diagnosis else run_report(db, run, scope, with_peaks=is_small)
    page.blocks += caveats(report)
    if zoomed:
        page.blocks.append(Text(f"{moment(span_s[0])} to {clock(span_s[1])}.", label="Selected:"))
    if diagnosis and diagnosis.incidents:
        shown = enumerate(diagnosis.incidents[:_SHOWN_INCIDENTS], 1)
        page.blocks.append(Bullets([f"Incident {n}: {incident_sentence(diagnosis, one)}" for n, one in shown]))
    page.blocks += [chart.result() for chart in charts]
    if run.source is RunSource.CEILING and not zoomed:
        page.blocks += [Heading("Ceiling"), *ceiling_blocks(stored_ceiling(db, run))]
    if run.source is RunSource.GRID and not zoomed:
        page.blocks += [Heading("Grid"), *grid_blocks(stored_grid(db, run))]
    page.blocks += report_blocks(report)
    if rows := list(map(_request_row, slowest_requests(db, scope))):
        header = ["sent", "latency", "TTFT", "kind", "outcome", "replica", "id"]
        page.blocks += [Heading("Slowest requests"), Table(header, rows)]
    return page


def _drawn(chart: Chart, width_px: int) -> Chart:
    return replace(chart, svg=to_svg(chart, width_px))


def _request_row(request: Request) -> list[str]:
    times = [clock(request.sent_at), ms(request.latency_ms), ms(request.ttft_ms)]
    return [*times, request.kind, request.outcome, request.backend or "", request.request_id]


def ceilings_page(db: Db) -> Document:
    blocks: list[Block] = []
    for run in list_runs(db, "source = ?", RunSource.CEILING)[:_SHOWN_CEILINGS]:
        blocks += [Heading(run.title), Link(describe(run), f"/runs/{run.run_id}")]
        blocks += [*simulated_label(run.simulated), *ceiling_blocks(stored_ceiling(db, run))]
    none_yet = Text("No ceiling yet. Find one with: tidegauge ceiling SCENARIO --target URL")
    return Document("Ceilings", "", blocks or [none_yet])


def nights_page(db: Db) -> Document:
    nights = stored_nights(db)
    blocks: list[Block] = []
    for name, key in sorted({night.name: night.key for night in nights}.items()):
        own = [night for night in nights if night.name == name and night.key in (key, None)][-TREND_NIGHTS:]
        latest = [[moment(night.ts), night.verdict, night.problem or ""] for night in reversed(own[-_SHOWN_NIGHTS:])]
        blocks += [Heading(name), *simulated_label(any(night.simulated for night in own)), *trend_charts(own)]
        blocks.append(Table(["night", "verdict", "why"], latest))
    return Document("Nightly trends", "", blocks or [Text("No night yet. Run: tidegauge nightly CONFIG.toml")])
