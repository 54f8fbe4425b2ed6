"""`keep_raw`: which old rows go. Each run's report and each night's figures stay."""

import msgspec

from reports.analysis.grid import stored_grid
from reports.analysis.report import run_report
from reports.to_json import to_json
from telemetry.figures.scope import Scope
from telemetry.figures.series import extent
from telemetry.records import OBSERVED, Result, ResultKind, RunSource, RunStatus
from telemetry.store.access import list_runs
from telemetry.store.db import Db
from telemetry.store.pruning import drop_rows


def prune(db: Db, before_s: float) -> None:
    """A run that is over goes whole, and leaves its report. Real traffic that goes on loses only its old rows."""
    for run in list_runs(db, "epoch(created_at) < ?", before_s):
        if not extent(db, Scope((run.run_id,), None, before_s)):
            continue
        if run.status != RunStatus.RUNNING and (run.ended_at or 0) < before_s:
            if run.source is RunSource.GRID:
                cells = Result(before_s, ResultKind.GRID, msgspec.to_builtins(stored_grid(db, run)))
                db.insert("results", run.run_id, [cells])
            drop_rows(db, run.run_id, before_s, to_json(run_report(db, run, Scope.of(run))))
        elif run.source in OBSERVED:
            drop_rows(db, run.run_id, before_s, None)
