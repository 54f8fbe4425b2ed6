"""Whole pages, as both the commands and the dashboard show them."""

from collections.abc import Sequence

from reports import words
from reports.ceiling import ceiling_blocks, ceiling_of
from reports.charts import event_marks, run_charts
from reports.document import Document, Heading, Table
from reports.summary import summary_document
from telemetry.figures.scope import Scope
from telemetry.figures.series import Series, extent
from telemetry.figures.summary import run_report
from telemetry.records import Run
from telemetry.slo import Slo
from telemetry.store.db import Db, Row


def report_figures(db: Db, run: Run, scope: Scope, slos: Sequence[Slo]) -> Row:
    """What `report --json` prints."""
    is_ceiling = run.source == "ceiling" and scope == Scope.of(run)
    return run_report(db, run, scope, slos) | ({"ceiling": ceiling_of(db, run)} if is_ceiling else {})


def report_page(db: Db, run: Run, scope: Scope, slos: Sequence[Slo], charts: bool) -> tuple[Row, Document]:
    figures = report_figures(db, run, scope, slos)
    span = extent(db, scope) if charts else None
    drawn = run_charts(Series(db, scope, *span), event_marks(db, scope)) if span else []
    document = summary_document(figures, drawn)
    if "ceiling" in figures:
        document.blocks += [Heading("Ceiling"), *ceiling_blocks(figures["ceiling"])]
    return figures, document


def runs_table(listing: list[Row]) -> Table:
    return Table(
        ["run", "name", "started", "what", "target", "requests", "status", "tags"],
        [
            [
                run["run_id"],
                run["name"] or "",
                words.moment(run["started_at"] or run["created_at"]),
                " ".join(filter(None, (run["source"], run["scenario"], "(simulated)" if run["simulated"] else None))),
                run["target"] or "",
                words.number(run["requests"]),
                run["status"],
                " ".join(f"{key}={value}" for key, value in (run["tags"] or {}).items()),
            ]
            for run in listing
        ],
    )
