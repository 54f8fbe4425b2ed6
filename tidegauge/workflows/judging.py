"""Comparisons and post-mortems. They need numpy, which a plain report should not have to load."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from reports.analysis.compare.runs import Comparison, compare_runs
from reports.analysis.diagnosis.postmortem import Diagnosis, diagnose
from reports.analysis.diagnosis.thresholds import parse_thresholds
from telemetry.errors import CannotMeasure
from telemetry.figures.scope import Scope
from telemetry.figures.series import extent
from telemetry.moments import parse_span
from telemetry.store.access import find_run, list_runs, reading, reading_run
from tidegauge.workflows.reporting import narrowed


def read_comparison(a: str, b: str, store: Path, min_change: float) -> Comparison:
    with reading(store) as db:
        return compare_runs(db, find_run(db, a), find_run(db, b), min_change)


@contextmanager
def open_diagnosis(
    run: str | None, store: Path, since: str | None, until: str | None, threshold: Sequence[str]
) -> Iterator[Diagnosis]:
    thresholds = parse_thresholds(threshold)
    if run is not None or not (since or until) or "+" in ((since or " ")[0], (until or " ")[0]):
        with reading_run(store, run) as (db, found):
            yield diagnose(db, [found], narrowed(found, since, until), thresholds)
        return
    since_s, until_s = parse_span(since, until, None)
    with reading(store) as db:
        runs = [found for found in list_runs(db) if extent(db, Scope((found.run_id,), since_s, until_s))]
        if not runs:
            raise CannotMeasure("The store holds nothing from that span of time. 'tidegauge runs' lists what it has.")
        yield diagnose(db, runs, Scope(tuple(found.run_id for found in runs), since_s, until_s), thresholds)
