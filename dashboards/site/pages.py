"""The dashboard's pages, made of the reports' own queries, charts and blocks."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from reports import words
from reports.ceiling import ceiling_blocks, ceiling_of
from reports.charts import Mark, event_marks, run_charts
from reports.document import Block, Bullets, Chart, Document, Heading, Link, Table, Text
from reports.night import trend_charts
from reports.postmortem.document import marks_of
from reports.postmortem.inquiry import investigate
from reports.render.svg import to_svg
from reports.summary import caveats, describe, simulated_label, summary_document
from telemetry.figures import verdicts
from telemetry.figures.generator import generator
from telemetry.figures.scope import Scope
from telemetry.figures.series import Series, extent
from telemetry.figures.summary import describe_run, own_slos, run_report
from telemetry.records import Run
from telemetry.store.access import list_runs, night_results, pruning_of
from telemetry.store.db import Db

LISTED_RUNS, SHOWN_CEILINGS, SLOWEST = 100, 6, 10
PEAKS_AT_ONCE_REQUESTS = 250_000


def matching_runs(db: Db, search: str) -> list[Run]:
    def text(run: Run) -> str:
        tags = (f"{key}={value}" for key, value in (run.tags or {}).items())
        return " ".join(filter(None, (run.run_id, run.name, run.target, run.scenario, run.source, *tags))).lower()

    return [run for run in list_runs(db) if all(word in text(run) for word in search.lower().split())]


def verdict_of(db: Db, run: Run) -> str:
    if run.status == "running":
        return "running"
    if run.source == "ceiling":
        return str(ceiling_of(db, run)["verdict"])
    if (pruned := pruning_of(db, run.run_id)) and pruned.figures:
        return str(pruned.figures["verdict"] or "no SLO")
    scope, slos = Scope.of(run), own_slos(run)
    strain = generator(db, scope) if slos else {}
    verdict = verdicts.overall(verdicts.judge(db, scope.requests, slo, strain)["verdict"] for slo in slos) or "no SLO"
    return verdict if run.status == "finished" else f"{verdict}, {run.status}"


def run_page(db: Db, run: Run, scope: Scope, findings: bool, width_px: int) -> Document:
    """`findings`, and a large run's peaks with them, take longer, so a browser asks for them once the rest is shown."""
    span_s, zoomed = extent(db, scope), scope != Scope.of(run)
    page = Document(run.name or run.run_id, describe(describe_run(run)))
    if span_s is None:
        nothing = "Nothing was recorded in this span." if zoomed else "Nothing has been recorded yet."
        pruned = not zoomed and pruning_of(db, run.run_id)
        page.blocks = summary_document(run_report(db, run, scope)).blocks if pruned else [Text(nothing)]
        return page
    if zoomed:
        span_s = (scope.since_s or span_s[0], scope.until_s or span_s[1])
    inquiry = investigate(db, [run], scope) if findings else None
    marks = marks_of(inquiry) if inquiry else event_marks(db, scope)
    is_small = db.value(f"SELECT count(*) FROM {scope.requests}") <= PEAKS_AT_ONCE_REQUESTS
    with ThreadPoolExecutor(1) as helper:  # drawing takes one core, and the figures the rest
        charts = helper.submit(db.beside, _drawn_charts, scope, span_s, marks, width_px)
        figures = inquiry.case.summary if inquiry else run_report(db, run, scope, peaks=is_small)
    warnings = list(caveats(figures))
    page.blocks += warnings
    if zoomed:
        page.blocks.append(Text(f"{words.moment(span_s[0])} to {words.clock(span_s[1])}.", label="Selected:"))
    if inquiry and inquiry.incidents:
        leads = enumerate((incident[0] for incident in inquiry.incidents[:5]), 1)
        page.blocks.append(Bullets([f"Incident {n}, {words.clock(lead.start_s)}: {lead.title}." for n, lead in leads]))
    page.blocks += charts.result()
    if run.source == "ceiling" and not zoomed:
        page.blocks += [Heading("Ceiling"), *ceiling_blocks(ceiling_of(db, run))]
    page.blocks += [*summary_document(figures).blocks[len(warnings) :], *_slowest(db, scope)]
    return page


def _drawn_charts(db: Db, scope: Scope, span_s: tuple[float, float], marks: list[Mark], width_px: int) -> list[Chart]:
    return [replace(chart, svg=to_svg(chart, width_px)) for chart in run_charts(Series(db, scope, *span_s), marks)]


def _slowest(db: Db, scope: Scope) -> Iterator[Block]:
    rows = db.rows(
        f"""SELECT epoch(sent_at) AS at_s, latency_ms, ttft_ms, kind, outcome, backend, request_id FROM {scope.requests}
            WHERE latency_ms IS NOT NULL ORDER BY latency_ms DESC, sent_at LIMIT {SLOWEST}"""
    )
    cells = [
        [
            words.clock(r["at_s"]),
            words.ms(r["latency_ms"]),
            words.ms(r["ttft_ms"]),
            r["kind"],
            r["outcome"],
            r["backend"] or "",
            r["request_id"],
        ]
        for r in rows
    ]
    if cells:
        yield from (
            Heading("Slowest requests"),
            Table(["sent", "latency", "TTFT", "kind", "outcome", "replica", "id"], cells),
        )


def ceilings_page(db: Db) -> Document:
    blocks: list[Block] = []
    for run in list_runs(db, "source = 'ceiling'")[:SHOWN_CEILINGS]:
        blocks += [Heading(run.name or run.run_id), Link(describe(describe_run(run)), f"/runs/{run.run_id}")]
        blocks += [*simulated_label(run.simulated), *ceiling_blocks(ceiling_of(db, run))]
    return Document(
        "Ceilings", "", blocks or [Text("No ceiling yet. Find one with: tidegauge ceiling SCENARIO --target URL")]
    )


def nights_page(db: Db) -> Document:
    nights = night_results(db)
    blocks: list[Block] = []
    for name, key in {night["name"]: night["key"] for night in nights}.items():
        own = [night for night in nights if night["key"] == key][-60:]
        blocks += [Heading(name), *simulated_label(own[-1]["simulated"]), *trend_charts(own)]
        blocks.append(
            Table(["night", "verdict"], [[words.moment(night["ts"]), night["verdict"]] for night in own[:-8:-1]])
        )
    return Document("Nightly trends", "", blocks or [Text("No night yet. Run: tidegauge nightly CONFIG.toml")])
