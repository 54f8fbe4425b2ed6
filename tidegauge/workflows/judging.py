"""Comparisons, explanations and post-mortems. They need numpy, which a plain report should not have to load."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from reports.analysis.compare.runs import Comparison, compare_runs
from reports.analysis.diagnosis.postmortem import Diagnosis, diagnose
from reports.analysis.diagnosis.targets import TargetDiagnoses, diagnose_targets
from reports.analysis.diagnosis.thresholds import parse_thresholds
from reports.analysis.explanation import Explanation, explain
from telemetry.errors import CannotMeasure
from telemetry.figures.models import for_model
from telemetry.figures.scope import Scope
from telemetry.figures.series import extent
from telemetry.moments import parse_span
from telemetry.records import OVERLOADED_ON_PURPOSE
from telemetry.store.access import find_history, list_runs, reading, reading_run
from tidegauge.workflows.reporting import narrowed


def read_comparison(a: str, b: str, store: Path, min_change: float, model: str | None = None) -> Comparison:
    with reading(store) as db:
        return compare_runs(db, find_history(db, a), find_history(db, b), min_change, model)


def read_explanation(wanted: str, store: Path) -> Explanation:
    with reading(store) as db:
        return explain(db, wanted.strip())


@contextmanager
def open_diagnosis(
    run: str | None,
    store: Path,
    since: str | None,
    until: str | None,
    threshold: Sequence[str],
    model: str | None = None,
) -> Iterator[Diagnosis | TargetDiagnoses]:
    thresholds = parse_thresholds(threshold)
    counts_from_run_start = any(moment.startswith("+") for moment in (since, until) if moment)
    if run is not None or not (since or until) or counts_from_run_start:
        with reading_run(store, run) as (db, found):
            yield diagnose(db, [found], for_model(db, narrowed(found, since, until), model), thresholds)
        return
    since_s, until_s = parse_span(since, until, None)
    with reading(store) as db:
        real = (found for found in list_runs(db) if not (found.source in OVERLOADED_ON_PURPOSE or found.is_predicted))
        runs = [found for found in real if extent(db, Scope((found.run_id,), since_s, until_s))]
        if not runs:
            raise CannotMeasure(
                "The store holds nothing from that span of time, ceilings, grids, checks and predictions aside. "
                "'tidegauge runs' lists them."
            )
        scope = Scope(tuple(found.run_id for found in runs), since_s, until_s)
        yield diagnose_targets(db, runs, for_model(db, scope, model), thresholds)
