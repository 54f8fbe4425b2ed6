"""The dashboard's pages, made of the reports' own queries, charts and blocks."""

from collections.abc import Iterator

from reports import words
from reports.ceiling import ceiling_blocks, ceiling_of
from reports.charts import event_marks, run_charts
from reports.document import Block, Bullets, Document, Heading, Link, Table, Text
from reports.night import trend_charts
from reports.postmortem.document import marks_of
from reports.postmortem.inquiry import investigate
from reports.summary import caveats, describe, simulated_label, summary_document
from telemetry.figures import verdicts
from telemetry.figures.generator import generator
from telemetry.figures.scope import Scope
from telemetry.figures.series import Series, extent
from telemetry.figures.summary import describe_run, own_slos, run_report
from telemetry.records import Run
from telemetry.store.access import list_runs, night_results
from telemetry.store.db import Db

LISTED_RUNS, SHOWN_CEILINGS, SLOWEST = 100, 6, 10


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
    scope, slos = Scope.of(run), own_slos(run)
    strain = generator(db, scope) if slos else {}
    verdict = verdicts.overall(verdicts.judge(db, scope.requests, slo, strain)["verdict"] for slo in slos) or "no SLO"
    return verdict if run.status == "finished" else f"{verdict}, {run.status}"


def run_page(db: Db, run: Run, scope: Scope, findings: bool) -> Document:
    """Looking for `findings` takes longer, so a browser asks for them once the rest is shown."""
    figures, span_s = run_report(db, run, scope), extent(db, scope)
    report, warnings = summary_document(figures), list(caveats(figures))
    zoomed = scope != Scope.of(run)
    blocks: list[Block] = list(warnings)
    if span_s is None:
        blocks.append(Text("Nothing was recorded in this span." if zoomed else "Nothing has been recorded yet."))
        return Document(run.name or run.run_id, report.subtitle, blocks)
    inquiry = investigate(db, [run], scope, summary=figures) if findings else None
    if zoomed:
        span_s = (scope.since_s or span_s[0], scope.until_s or span_s[1])
        blocks.append(Text(f"{words.moment(span_s[0])} to {words.clock(span_s[1])}.", label="Selected:"))
    if inquiry and inquiry.incidents:
        blocks.append(
            Bullets(
                [
                    f"Incident {n}, {words.clock(i[0].start_s)}: {i[0].title}."
                    for n, i in enumerate(inquiry.incidents[:5], 1)
                ]
            )
        )
    blocks += run_charts(Series(db, scope, *span_s), marks_of(inquiry) if inquiry else event_marks(db, scope))
    if run.source == "ceiling" and not zoomed:
        blocks += [Heading("Ceiling"), *ceiling_blocks(ceiling_of(db, run))]
    blocks += [*report.blocks[len(warnings) :], *_slowest(db, scope)]
    return Document(run.name or run.run_id, report.subtitle, blocks)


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
