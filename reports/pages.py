"""Whole pages, as both the commands and the dashboard show them."""

from collections.abc import Sequence

from reports import words
from reports.document import Document, Table
from reports.summary import summary_document
from telemetry.figures.scope import Scope
from telemetry.figures.summary import run_report
from telemetry.records import Run
from telemetry.slo import Slo
from telemetry.store.db import Db, Row


def report_page(db: Db, run: Run, scope: Scope, slos: Sequence[Slo], charts: bool) -> tuple[Row, Document]:
    figures = run_report(db, run, scope, slos)
    return figures, summary_document(figures)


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
