"""A span of time across runs. Each target is judged apart, so that one's successes cannot hide another's outage."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from reports.analysis.diagnosis.postmortem import Diagnosis, diagnose
from reports.analysis.diagnosis.thresholds import Thresholds
from reports.analysis.report import Report, run_report
from telemetry.figures.scope import Scope
from telemetry.records import Run
from telemetry.store.db import Db


@dataclass
class TargetDiagnoses:
    each: list[Diagnosis]  # the least available first
    report: Report  # of them all


def diagnose_targets(db: Db, runs: Sequence[Run], scope: Scope, limits: Thresholds) -> Diagnosis | TargetDiagnoses:
    each = []
    for own in _by_target(db, runs):
        part = replace(scope, run_ids=tuple(run.run_id for run in own))
        if not scope.model or db.exists(f"FROM {part.requests}"):
            each.append(diagnose(db, own, part, limits))
    if len(each) <= 1:
        return each[0] if each else diagnose(db, runs, scope, limits)
    each.sort(key=lambda one: (1 if one.impact.availability is None else one.impact.availability, not one.incidents))
    return TargetDiagnoses(each, run_report(db, runs[0], scope))


def _by_target(db: Db, runs: Sequence[Run]) -> list[list[Run]]:
    """Readings and host logs often name no target. If there is only one, they are taken to be of it."""
    evidence = [run for run in runs if not run.target and not db.exists("FROM requests WHERE run_id = ?", run.run_id)]
    groups: dict[str | None, list[Run]] = {}
    for run in (run for run in runs if run not in evidence):
        groups.setdefault(run.target, []).append(run)
    if len(groups) <= 1:
        return [list(runs)]
    return [*groups.values(), evidence] if evidence else [*groups.values()]
