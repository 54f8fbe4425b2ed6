"""A run's page, made of the reports' own queries, charts and blocks."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace

import msgspec

from dashboards.site.findings import OPEN_INCIDENT, Findings, KeptFindings, incidents_tile
from dashboards.site.nights import night_text
from dashboards.site.page import ALL_RUNS, SMALL_ROWS, Page, job_url, run_url
from reports.analysis.grid import stored_grid
from reports.analysis.live import LiveStats
from reports.analysis.report import Report, run_report, with_results
from reports.analysis.slo_verdict import without_pass, worst_of
from reports.analysis.trends import NightRecord, stored_nights
from reports.blocks import Block, Document, Heading, Link, Table, Text, Tile, Tiles
from reports.charts.panels import event_marks, run_charts
from reports.documents.grid import grid_blocks
from reports.documents.headlines import figure_tiles, verdict_tile
from reports.documents.phrases import TONES, describe
from reports.documents.report import caveats, report_blocks, report_document, result_blocks
from reports.words import clock, ms, number, span
from telemetry.figures.scope import Scope, is_pruned
from telemetry.figures.series import Series, extent, noted_events
from telemetry.figures.totals import slowest_requests
from telemetry.records import OBSERVED, Request, Run, RunSource, RunStatus
from telemetry.results import SloReason, Verdict
from telemetry.store.access import history_of
from telemetry.store.db import Db
from telemetry.units import utc

_LIVE_REFRESH_S = 0.7


@dataclass(frozen=True)
class Selection:
    """The span that the reader chose, to the millisecond."""

    since_s: float | None = None
    until_s: float | None = None

    def __bool__(self) -> bool:
        return bool(self.since_s or self.until_s)

    @property
    def since(self) -> str:
        return _exact(self.since_s)

    @property
    def until(self) -> str:
        return _exact(self.until_s)

    @property
    def query(self) -> str:
        return f"?from={self.since}&to={self.until}" if self else ""

    def of(self, run: Run) -> Scope:
        return Scope.of(run).within(self.since_s, self.until_s)


def _exact(at_s: float | None) -> str:
    return utc(at_s).isoformat(timespec="milliseconds").replace("+00:00", "Z") if at_s else ""


@dataclass
class Now:
    """What a live run's journal knows, and the store does not."""

    at_s: float
    has_incident: bool
    unheard: list[str]
    tiles: list[Tile]

    @classmethod
    def of(cls, stats: LiveStats) -> "Now":
        silence, tiles = stats.unserved, []
        if stats.run and stats.run.source is not RunSource.WATCH:
            note = f"no output for {span(round(stats.now_s - silence.start_s))}" if silence else ""
            tiles.append(Tile("In flight now", number(stats.in_flight), "bad" if silence else "plain", note))
        if stats.run and stats.run.source not in OBSERVED:
            per_s = stats.per_s(stats.tallies()[0].output_tokens, recent=True)
            tiles.append(Tile("Tokens/s, last 30 s", number(per_s)))
        return cls(
            stats.now_s,
            stats.has_incident,
            list(stats.unheard_workers),
            tiles,
        )


def run_page(db: Db, run: Run, selection: Selection, kept: KeptFindings, wants_findings: bool, now: Now | None) -> Page:
    scope, url, is_live = selection.of(run), run_url(run.reference), run.status is RunStatus.RUNNING
    night = next((night for night in reversed(stored_nights(db)) if night.run_id == run.run_id), None)
    back = [ALL_RUNS]
    if not run.is_predicted:
        back.append(Link("Post-mortem" + " of this span" * bool(selection), f"{url}/postmortem{selection.query}"))
    back += [Link(f"Nights of {night.name}", job_url(night.name))] if night else []
    if not run.continues and run.name and len(history_of(db, run)) > 1:
        back.append(Link(f"All runs called {run.name}, as one", run_url(run.name)))
    back += [Link("Whole run", url)] * bool(selection)
    page = Page(Document(run.title, describe(run), [], back), span_base=f"{url}?", values={"selection": selection})
    page.refresh_s = _LIVE_REFRESH_S if is_live else None
    recorded_s = extent(db, scope)
    if not (recorded_s or now):
        page.document.blocks = _without_rows(db, run, selection)
        return page
    start_s, end_s = recorded_s or (run.began_s, run.began_s)
    if now:
        start_s, end_s = min(start_s, scope.since_s or run.began_s), max(end_s, now.at_s)
    start_s, end_s = (scope.since_s or start_s, scope.until_s or end_s) if selection else (start_s, end_s)

    found = kept.get(run, selection)
    is_searched = bool(recorded_s) and not run.is_predicted
    if wants_findings and is_searched:  # always afresh: the run may have been given a log or a note since
        found = kept.find(db, run, scope, selection, with_apart=bool(selection))
    page.is_pending = is_searched and (not found or found.is_stale if is_live else not wants_findings)
    report = found.report if found and wants_findings and not is_live else _report(db, run, scope, found)
    report = with_results(db, _without_passes(report) if now and now.unheard else report, scope)
    marks = [mark for mark in found.marks if mark.end_s] if found else []
    series = Series(db, scope, start_s, max(start_s, end_s), now.at_s if now else None)

    blocks = page.document.blocks
    blocks.append(Tiles(list(_tiles(report, found, now, None if selection else night, f"{url}/postmortem"))))
    blocks += [night_text(night)] if night and night.verdict is not Verdict.PASS else []
    report.present = None  # the banner above has it
    blocks += [*caveats(report), *(found.texts if found else ())]
    blocks += found.apart if found else []
    if results := list(result_blocks(report)):
        blocks += [*results, Heading("Over time")]
    blocks += run_charts(series, [*marks, *event_marks(noted_events(db, scope))])
    if selection:
        blocks += [Heading("This span"), *_span_blocks(run, selection)]
    blocks += report_blocks(report)
    if rows := list(map(_request_row, slowest_requests(db, scope))):
        header = ["sent", "latency", "TTFT", "kind", "outcome", "replica", "id"]
        blocks += [Heading("Slowest requests"), Table(header, rows)]
    return page


def _without_rows(db: Db, run: Run, selection: Selection) -> list[Block]:
    if run.source is RunSource.GRID and (grid := stored_grid(db, run)).is_imported:
        return list(grid_blocks(grid))
    if not is_pruned(db, selection.of(run)):
        return [Text("Nothing was recorded in this span." if selection else "Nothing has been recorded yet.")]
    if selection:
        return [Text("The rows of this span were pruned.")]
    return report_document(run_report(db, run, Scope.of(run))).blocks


def _report(db: Db, run: Run, scope: Scope, found: Findings | None) -> Report:
    """A large run's peaks come with its findings."""
    rows = sum(db.value(f"SELECT count(*) FROM {scope.table(table)}") for table in ("requests", "samples"))
    report = run_report(db, run, scope, with_peaks=rows <= SMALL_ROWS)
    if found and report.figures.peaks_deferred:
        report.figures.peaks, report.figures.peaks_deferred = found.report.figures.peaks, False
    return report


def _without_passes(report: Report) -> Report:
    """A worker that is not heard has requests that nobody knows of."""
    return msgspec.structs.replace(report, slos=[without_pass(slo, SloReason.RECORDS_MISSING) for slo in report.slos])


def _tiles(
    report: Report, found: Findings | None, now: Now | None, night: NightRecord | None, href: str
) -> Iterator[Tile]:
    verdict = verdict_tile(report)
    if night and night.verdict is not Verdict.PASS:
        worst = worst_of(filter(None, (night.verdict, report.run_verdict.verdict))) or night.verdict
        yield Tile("Verdict", worst.upper(), TONES[worst], "by the nightly", job_url(night.name))
        yield from [verdict] * bool(report.ceiling)
    else:
        yield replace(verdict, label="Verdict so far") if now and verdict.label == "Verdict" else verdict
    yield from now.tiles if now else ()
    if now and now.has_incident:
        yield OPEN_INCIDENT
    elif not report.run.is_predicted:
        yield incidents_tile([found], href) if found else Tile("Incidents", "…", note="not yet looked for")
    for tile in figure_tiles(report):
        # These stand still while requests hang, so they say what they count.
        is_of_ended = now and tile.label in ("Requests", "Output tokens/s") and report.figures.totals.requests
        yield replace(tile, note="of those that have ended") if is_of_ended else tile


def _span_blocks(run: Run, selection: Selection) -> Iterator[Block]:
    yield Text(f"{selection.since or 'the start'} to {selection.until or 'the end'}.", label="Selected:")
    edges = (("--since", selection.since), ("--until", selection.until))
    command = " ".join(
        ["tidegauge report", shlex.quote(run.reference), *(f"{flag} {edge}" for flag, edge in edges if edge)]
    )
    yield Text(command, label="The same figures:")


def _request_row(request: Request) -> list[str]:
    times = [clock(request.sent_at), ms(request.latency_ms), ms(request.ttft_ms)]
    return [*times, request.kind, request.outcome, request.backend or "", request.request_id]
