"""A run's page, made of the reports' own queries, charts and blocks."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from urllib.parse import urlencode

import msgspec

from dashboards.site.findings import OPEN_INCIDENT, Findings, KeptFindings, incidents_tile
from dashboards.site.nights import night_text
from dashboards.site.page import ALL_RUNS, SMALL_ROWS, Page, explain_url, job_url, run_url
from dashboards.site.selection import Selection
from reports.analysis.grid import stored_grid
from reports.analysis.live import LiveStats
from reports.analysis.report import Report, run_report, with_results
from reports.analysis.slo_verdict import without_pass, worst_of
from reports.analysis.trends import NightRecord, stored_nights
from reports.blocks import Block, Document, Heading, Link, Table, Text, Tile, Tiles
from reports.charts.panels import BY_HAND, event_marks, run_charts
from reports.charts.states import states_chart
from reports.documents.grid import grid_blocks
from reports.documents.headlines import figure_tiles, verdict_tile
from reports.documents.phrases import TONES, describe
from reports.documents.report import caveats, report_blocks, report_document, result_blocks
from reports.words import clock_within, ms, number, span
from telemetry.figures.models import busiest_models
from telemetry.figures.scope import Scope, is_pruned
from telemetry.figures.series import Series, extent, noted_events
from telemetry.figures.totals import slowest_requests
from telemetry.records import OBSERVED, Event, Request, Run, RunSource, RunStatus
from telemetry.results import SloReason, Verdict
from telemetry.store.access import history_of
from telemetry.store.db import Db

_LIVE_REFRESH_S = 0.7
_MOST_EVENTS = 50


@dataclass
class Now:
    """What a live run's journal knows, and the store does not."""

    at_s: float
    has_incident: bool
    unheard_workers: list[str]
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
        return cls(stats.now_s, stats.has_incident, list(stats.unheard_workers), tiles)


def run_page(db: Db, run: Run, selection: Selection, kept: KeptFindings, wants_findings: bool, now: Now | None) -> Page:
    scope, url, is_live = selection.of(run), run_url(run.reference), run.status is RunStatus.RUNNING
    night = next((night for night in reversed(stored_nights(db)) if night.run_id == run.run_id), None)
    document = Document(run.title, describe(run), [], list(_links(db, run, selection, night)))
    page = Page(document, span_base=selection.span_base(url), values={"selection": selection})
    page.explain_base = selection.span_base(f"{url}/explain") if db.exists(f"FROM {scope.requests}") else None
    page.refresh_s = _LIVE_REFRESH_S if is_live else None
    recorded_s = extent(db, scope)
    if not (recorded_s or now):
        page.document.blocks = _without_rows(db, run, selection)
        return page
    start_s, end_s = recorded_s or (run.began_s, run.began_s)
    if now:
        start_s, end_s = min(start_s, scope.since_s or run.began_s), max(end_s, now.at_s)
    if selection.is_span:
        start_s, end_s = scope.since_s or start_s, scope.until_s or end_s

    found = kept.get(db, run, selection)
    is_searched = bool(recorded_s) and not run.is_predicted
    if wants_findings and is_searched:  # always afresh: the run may have been given a log or a note since
        found = kept.find(db, run, scope, selection, with_apart=selection.is_span)
    needs_findings = (not found or found.is_stale) if is_live else not wants_findings
    page.is_pending = is_searched and needs_findings
    report = found.report if found and wants_findings and not is_live else _report(db, run, scope, found)
    report = with_results(db, _without_passes(report) if now and now.unheard_workers else report, scope)
    marks = [mark for mark in found.marks if mark.end_s] if found else []
    series = Series(db, scope, start_s, max(start_s, end_s), now.at_s if now else None)

    blocks = page.document.blocks
    whole_run_night = None if selection.query else night  # a night's verdict is not of a span, or of one model
    blocks.append(Tiles(list(_tiles(report, found, now, whole_run_night, f"{url}/postmortem{selection.query}"))))
    if night and night.verdict is not Verdict.PASS:
        blocks.append(night_text(night))
    report.present = None  # the banner above has it
    blocks += caveats(report)
    if found:
        blocks += [*found.texts, *found.apart]
    if results := list(result_blocks(report)):
        blocks += [*results, Heading("Over time")]
    events = noted_events(db, scope)
    if searched := found or kept.get(db, run, selection.whole):  # so that the strips stay through a zoom
        blocks.append(states_chart(searched.strips, series))
    blocks += run_charts(series, [*marks, *event_marks(events)])
    if selection.query:
        blocks += [Heading("This span" if selection.is_span else "This model"), *_selection_blocks(run, selection)]
    clock = clock_within(start_s, end_s)
    blocks += _event_blocks(events, clock)
    blocks += report_blocks(report)
    if rows := [_request_row(request, run, clock) for request in slowest_requests(db, scope)]:
        header = ["sent", "latency", "TTFT", "kind", "outcome", "replica", "why", ""]
        blocks += [Heading("Slowest requests"), Table(header, rows)]
    return page


def _links(db: Db, run: Run, selection: Selection, night: NightRecord | None) -> Iterator[Link]:
    url = run_url(run.reference)
    yield ALL_RUNS
    if not run.is_predicted:
        yield Link(
            "Post-mortem of this span" if selection.is_span else "Post-mortem", f"{url}/postmortem{selection.query}"
        )
        yield Link("What if", f"/what-if?{urlencode({'traffic': run.run_id})}")
    if night:
        yield Link(f"Nights of {night.name}", job_url(night.name))
    if not run.continues and run.name and len(history_of(db, run)) > 1:
        yield Link(f"All runs called {run.name}, as one", run_url(run.name))
    if selection.is_span:
        yield Link("Whole run", url + selection.whole.query)
    if selection.model:
        yield Link("All models", url + replace(selection, model=None).query)
    if len(models := busiest_models(db, Scope(run.run_ids))) > 1:
        others = (model for model in models if model != selection.model)
        yield from (Link(f"Only {model}", url + replace(selection, model=model).query) for model in others)


def _event_blocks(events: Sequence[Event], clock: Callable[[float], str]) -> Iterator[Block]:
    """Notes and events in full, since a chart has room for only the first words of each."""
    if not events:
        return
    notes_first = sorted(events, key=lambda event: event.code not in BY_HAND)
    shown = sorted(notes_first[:_MOST_EVENTS], key=lambda event: event.ts)
    yield from (Heading("Notes and events"), Table(None, [[clock(event.ts), event.text] for event in shown]))
    if len(events) > len(shown):
        yield Text("There are more in the events table.")


def _without_rows(db: Db, run: Run, selection: Selection) -> list[Block]:
    if run.source is RunSource.GRID and (grid := stored_grid(db, run)).is_imported:
        return list(grid_blocks(grid))
    if not is_pruned(db, selection.of(run)):
        return [Text("Nothing was recorded in this span." if selection.is_span else "Nothing has been recorded yet.")]
    if selection.is_span:
        return [Text("The rows of this span were pruned.")]
    return report_document(run_report(db, run, Scope.of(run))).blocks


def _report(db: Db, run: Run, scope: Scope, found: Findings | None) -> Report:
    """A large run's peaks are slow to find, so they are taken from its findings once those have come."""
    rows = sum(db.value(f"SELECT count(*) FROM {scope.table(table)}") for table in ("requests", "samples"))
    report = run_report(db, run, scope, with_peaks=rows <= SMALL_ROWS)
    if found and report.figures.peaks_deferred:
        report.figures.peaks, report.figures.peaks_deferred = found.report.figures.peaks, False
    return report


def _without_passes(report: Report) -> Report:
    """No SLO may pass while a worker is not heard, since its requests are unknown."""
    return msgspec.structs.replace(report, slos=[without_pass(slo, SloReason.RECORDS_MISSING) for slo in report.slos])


def _tiles(
    report: Report, found: Findings | None, now: Now | None, night: NightRecord | None, href: str
) -> Iterator[Tile]:
    verdict = verdict_tile(report)
    if night and night.verdict is not Verdict.PASS:
        worst = worst_of(filter(None, (night.verdict, report.run_verdict.verdict))) or night.verdict
        yield Tile("Verdict", worst.upper(), TONES[worst], "by the nightly", job_url(night.name))
        if report.ceiling:
            yield verdict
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


def _selection_blocks(run: Run, selection: Selection) -> Iterator[Block]:
    model = f", for {selection.model} alone" if selection.model else ""
    yield Text(f"{selection.since or 'the start'} to {selection.until or 'the end'}{model}.", label="Selected:")
    flags = (("--since", selection.since), ("--until", selection.until), ("--model", selection.model))
    words = [word for flag, value in flags if value for word in (flag, value)]
    yield Text(shlex.join(["tidegauge", "report", run.reference, *words]), label="The same figures:")


def _request_row(request: Request, run: Run, clock: Callable[[float], str]) -> list[str | Link]:
    times = [clock(request.sent_at), ms(request.latency_ms), ms(request.ttft_ms)]
    session = Link("its session", explain_url(run, request.session_id)) if request.session_id else ""
    why = Link(request.request_id, explain_url(run, request.request_id))
    return [*times, request.kind, request.outcome, request.backend or "", why, session]
