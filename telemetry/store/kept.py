"""Reading back the results that the store keeps: a ceiling's steps, a grid, and the reports of pruned runs."""

from typing import TypeVar

import msgspec
from msgspec import Struct

from telemetry.records import ResultKind
from telemetry.results import Figures, Goodput, SloResult
from telemetry.store.db import Db

T = TypeVar("T")


class KeptReport(Struct, kw_only=True):
    """Its fields are those of a `Report`."""

    figures: Figures
    slos: list[SloResult]
    goodput: Goodput | None
    notes: list[str]
    warmup_requests: int | None = None
    pruned_before_s: float | None = None


class Pruning(Struct):
    """The result that marks a pruned run. The rows from before the result's time were dropped."""

    report: KeptReport | None = None  # kept if all of the rows are gone


def results_of(db: Db, run_id: str, kind: ResultKind, shape: type[T]) -> list[T]:
    """Oldest first."""
    rows = db.tuples("SELECT figures FROM results WHERE run_id = ? AND kind = ? ORDER BY ts", run_id, kind)
    return [msgspec.json.decode(figures, type=shape) for (figures,) in rows]


def kept_report(db: Db, run_id: str) -> KeptReport | None:
    return next((pruning.report for pruning in results_of(db, run_id, ResultKind.PRUNED, Pruning)), None)
