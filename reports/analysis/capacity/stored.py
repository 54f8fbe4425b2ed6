"""A ceiling, from the steps that the store keeps of it."""

from reports.analysis.capacity.ceiling import conclude
from reports.analysis.capacity.results import Ceiling, Ending, SearchEnd, Step
from telemetry.records import ResultKind, Run
from telemetry.store.access import list_runs
from telemetry.store.db import Db
from telemetry.store.kept import results_of


def stored_ceiling(db: Db, run: Run) -> Ceiling:
    steps = results_of(db, run.run_id, ResultKind.STEP, Step)
    endings = results_of(db, run.run_id, ResultKind.SEARCH, Ending)
    return conclude(run, steps, endings[0].ended_by if endings else SearchEnd.INTERRUPT)


def latest_ceiling(db: Db, target: str | None) -> Ceiling | None:
    """The newest for this target that found a level."""
    ceilings = (stored_ceiling(db, run) for run in list_runs(db, "source = 'ceiling' AND target = ?", target))
    return next((ceiling for ceiling in ceilings if ceiling.level), None)
