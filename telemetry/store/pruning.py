"""Dropping a run's old rows, or all of it."""

from telemetry.records import Result, ResultKind
from telemetry.sql import quote
from telemetry.store.db import Db
from telemetry.store.kept import KeptReport, Pruning
from telemetry.store.schema import RUN_TABLES, TIME_COLUMNS
from telemetry.units import iso


def drop_rows(db: Db, run_id: str, before_s: float, report: KeptReport | None) -> None:
    """Drops the rows from before a time.

    A run that is over gives a `report` to keep in their place. A run that goes on gives none, and keeps the
    connections that were still open at that time.
    """
    with db.transaction():
        db.execute("DELETE FROM results WHERE run_id = ? AND kind = ?", run_id, ResultKind.PRUNED)
        db.insert("results", run_id, [Result.of(before_s, ResultKind.PRUNED, Pruning(report))])
        for table, column in TIME_COLUMNS.items():
            if table != "open_requests":
                is_closed = f" AND epoch(closed_at) < {before_s}" if table == "connections" and not report else ""
                is_old = f"{column} < TIMESTAMPTZ '{iso(before_s)}'"
                db.execute(f"DELETE FROM {table} WHERE run_id = ? AND {is_old}{is_closed}", run_id)


def forget_kept_report(db: Db, run_id: str) -> None:
    """For a run that goes on after all, since the report that was kept no longer stands for it."""
    db.execute("UPDATE results SET figures = '{}' WHERE run_id = ? AND kind = ?", run_id, ResultKind.PRUNED)


def drop_run(db: Db, run_id: str) -> None:
    """A night's figures stay, as they do at pruning, so that no baseline moves."""
    for table in RUN_TABLES:
        is_no_night = f" AND kind != {quote(ResultKind.NIGHT)}" if table == "results" else ""
        db.execute(f"DELETE FROM {table} WHERE run_id = ?{is_no_night}", run_id)
