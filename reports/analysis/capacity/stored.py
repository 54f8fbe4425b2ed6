"""A ceiling, from the steps that the store keeps of it."""

from datetime import datetime

from reports.analysis.capacity.ceiling import conclude
from reports.analysis.capacity.results import Ceiling, SearchEnd, Step, StepReason
from telemetry.records import LoadModel, ResultKind, Run
from telemetry.results import Verdict
from telemetry.store.access import list_runs
from telemetry.store.db import Db
from telemetry.store.kept import JsonObject, figures_from_json, results_of, slo_result_from_json


def stored_ceiling(db: Db, run: Run) -> Ceiling:
    unit = run.known_settings.load_model or LoadModel.USERS
    steps = [step_from_json(result.figures, unit) for result in results_of(db, ResultKind.STEP, run.run_id)]
    endings = [SearchEnd(result.figures["ended_by"]) for result in results_of(db, ResultKind.SEARCH, run.run_id)]
    return conclude(run, steps, endings[0] if endings else SearchEnd.INTERRUPT)


def latest_ceiling(db: Db, target: str | None) -> Ceiling | None:
    """The newest for this target that found a level."""
    ceilings = (stored_ceiling(db, run) for run in list_runs(db, "source = 'ceiling' AND target = ?", target))
    return next((ceiling for ceiling in ceilings if ceiling.level), None)


def step_from_json(kept: JsonObject, unit: LoadModel) -> Step:
    return Step(
        unit=unit,
        level=kept[unit],
        start=datetime.fromisoformat(kept["start"]),
        end=datetime.fromisoformat(kept["end"]),
        duration_s=kept["duration_s"],
        figures=figures_from_json(kept),
        requests_per_s=kept["requests_per_s"],
        output_tokens_per_s=kept["output_tokens_per_s"],
        user_tokens_per_s=kept["user_tokens_per_s"],
        mean_in_flight=kept["mean_in_flight"],
        slos=list(map(slo_result_from_json, kept["slos"])),
        verdict=Verdict(kept["verdict"]),
        reason=next((reason for reason in StepReason if reason == kept["why"]), None),
        too_short=kept["too_short"],
        sustained_errors=kept["sustained_errors"],
    )
