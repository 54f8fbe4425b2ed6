"""Reading the store: reports and SQL."""

from collections.abc import Sequence
from pathlib import Path

from reports.analysis.report import Report, report_with_results
from reports.blocks import Chart
from reports.charts.panels import event_marks, run_charts
from telemetry.figures.models import for_model
from telemetry.figures.scope import Scope
from telemetry.figures.series import Series, extent, noted_events
from telemetry.moments import parse_span, span_of
from telemetry.records import Run
from telemetry.slo import parse_slo
from telemetry.store.access import reading, reading_run
from telemetry.store.db import Db, SqlRow
from telemetry.store.query import read_only_query


def read_report(
    reference: str | None,
    store: Path,
    slo: Sequence[str] = (),
    since: str | None = None,
    until: str | None = None,
    with_charts: bool = False,
    model: str | None = None,
) -> tuple[Report, list[Chart]]:
    slos = list(map(parse_slo, slo))
    with reading_run(store, reference) as (db, run):
        scope = for_model(db, narrowed(run, since, until), model)
        return report_with_results(db, run, scope, slos), _charts(db, scope) if with_charts else []


def read_charts(run: Run, store: Path) -> list[Chart]:
    with reading_run(store, run.run_id) as (db, _):
        return _charts(db, Scope.of(run))


def _charts(db: Db, scope: Scope) -> list[Chart]:
    span_s = extent(db, scope)
    return list(run_charts(Series(db, scope, *span_s), event_marks(noted_events(db, scope)))) if span_s else []


def run_query(query: str, store: Path) -> tuple[list[str], list[SqlRow]]:
    with reading(store) as db:
        return read_only_query(db, query)


def narrowed(run: Run, since: str | None, until: str | None) -> Scope:
    return Scope.of(run).within(*parse_span(since, until, span_of(run)))
