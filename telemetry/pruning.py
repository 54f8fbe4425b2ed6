"""Dropping old raw rows. Each run's report and each night's figures stay."""

from telemetry.figures.scope import Scope
from telemetry.figures.series import extent
from telemetry.figures.summary import run_report
from telemetry.records import OBSERVED, Result
from telemetry.store.access import list_runs
from telemetry.store.db import Db
from telemetry.store.schema import TIME_COLUMNS


def prune(db: Db, before_s: float) -> None:
    """A run that is over goes whole, and leaves its report. Real traffic that goes on loses only its old rows."""
    for run in list_runs(db, "epoch(created_at) < ?", before_s):
        old = Scope((run.run_id,), None, before_s)
        is_over = run.status != "running" and (run.ended_at or 0) < before_s
        if not extent(db, old) or not (is_over or run.source in OBSERVED):
            continue
        kept = Result(before_s, "pruned", run_report(db, run, Scope.of(run)) if is_over else {})
        with db.transaction():
            db.execute("DELETE FROM results WHERE run_id = ? AND kind = 'pruned'", run.run_id)
            db.insert("results", run.run_id, [kept])
            for table in TIME_COLUMNS.keys() - {"open_requests"}:
                ended = f" AND epoch(closed_at) < {before_s}" if table == "connections" and not is_over else ""
                db.execute(f"DELETE FROM {table} WHERE {old.where(table)}{ended}")
