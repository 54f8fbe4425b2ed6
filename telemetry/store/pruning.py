"""Dropping old raw rows. Each run's report and each night's figures stay."""

import time

from telemetry.figures.scope import Scope
from telemetry.figures.summary import run_report
from telemetry.records import Result
from telemetry.store.access import list_runs, results_of
from telemetry.store.db import Db
from telemetry.store.schema import TIME_COLUMNS


def prune(db: Db, before_s: float) -> int:
    """Prunes whole runs that were made and ended before then. Returns how many."""
    old = list_runs(db, "status != 'running' AND epoch(greatest(ended_at, created_at)) < ?", before_s)
    runs = [run for run in old if not results_of(db, run.run_id, "pruned")]
    for run in runs:
        kept = Result(time.time(), "pruned", run_report(db, run, Scope.of(run)))
        with db.transaction():
            db.insert("results", run.run_id, [kept])
            for table in TIME_COLUMNS:
                db.execute(f"DELETE FROM {table} WHERE run_id = ?", run.run_id)
    return len(runs)
