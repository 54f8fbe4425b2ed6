"""`keep_raw` and `--keep-raw`: which old rows go. Each run's report and each night's figures stay.

`record` and `watch` run this module as a process of its own, so that it does not slow the traffic passing by.
"""

import sys
import time
from pathlib import Path

import msgspec

from reports.analysis.grid import stored_grid
from reports.analysis.report import run_report
from telemetry.errors import TidegaugeError
from telemetry.figures.scope import Scope
from telemetry.figures.series import extent
from telemetry.records import OBSERVED, Result, ResultKind, Run, RunSource, RunStatus
from telemetry.store.access import history_of, list_runs, writing
from telemetry.store.db import Db
from telemetry.store.kept import KeptReport
from telemetry.store.pruning import drop_rows


def prune(db: Db, before_s: float) -> None:
    for run in list_runs(db):
        _prune_run(db, run, before_s)


def prune_observed(db: Db, now_s: float) -> None:
    """Only runs that asked for it. The latest of a name speaks for the runs that it continues."""
    for run in list_runs(db):
        if keep_raw_s := history_of(db, run)[0].known_settings.keep_raw_s:
            _prune_run(db, run, now_s - keep_raw_s)


def _prune_run(db: Db, run: Run, before_s: float) -> None:
    """A run that is over goes whole, and leaves its report. Real traffic that goes on loses only its old rows."""
    if run.created_at >= before_s or not extent(db, Scope((run.run_id,), None, before_s)):
        return
    if run.status != RunStatus.RUNNING and (run.ended_at or 0) < before_s:
        if run.source is RunSource.GRID:
            db.insert("results", run.run_id, [Result.of(before_s, ResultKind.GRID, stored_grid(db, run))])
        report = msgspec.convert(run_report(db, run, Scope.of(run)), KeptReport, from_attributes=True)
        drop_rows(db, run.run_id, before_s, report)
    elif run.source in OBSERVED:
        drop_rows(db, run.run_id, before_s, None)


if __name__ == "__main__":
    try:
        with writing(Path(sys.argv[1])) as store:
            prune_observed(store, time.time())
    except TidegaugeError as error:
        sys.exit(str(error))
