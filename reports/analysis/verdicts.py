"""The verdicts on a stored run: on each of its SLOs, and on the run as a whole."""

from collections.abc import Sequence
from enum import StrEnum

import msgspec

from reports.analysis.slo_verdict import judge_counts, worst_of
from telemetry.figures.scope import Scope
from telemetry.figures.slos import count_for_slo, count_for_whole
from telemetry.records import OBSERVED, Run, RunStatus
from telemetry.results import GeneratorFigures, OutcomeCounts, SloCounts, SloResult, Verdict
from telemetry.slo import Slo, parse_slo
from telemetry.store.db import Db


class RunProblem(StrEnum):
    """What keeps a run from passing, whatever its SLOs say."""

    INTERRUPTED = "interrupted"
    GENERATOR_LIMITED = "generator_limited"
    NONE_SUCCEEDED = "none_succeeded"
    MOSTLY_FAILED = "mostly_failed"


class RunVerdict(msgspec.Struct):
    verdict: Verdict | None  # None: nothing was asked of it, and it has no problem
    problems: list[RunProblem]

    @property
    def measured_nothing(self) -> bool:
        return RunProblem.INTERRUPTED in self.problems or RunProblem.NONE_SUCCEEDED in self.problems


def own_slos(run: Run) -> list[Slo]:
    return list(map(parse_slo, run.known_settings.slo))


def judge_slo(db: Db, requests: str, slo: Slo, generator_limited: bool | None, records_missing: bool) -> SloResult:
    """`requests` is a subquery."""
    return judge_counts(slo, count_for_slo(db, requests, slo), generator_limited, records_missing)


def judge_slos(
    db: Db, scope: Scope, slos: Sequence[Slo], generator: GeneratorFigures, requests: str | None = None
) -> list[SloResult]:
    """`requests` is a subquery, if the SLOs on each request are to have other rows than the scope's."""

    def count(slo: Slo) -> SloCounts:
        if slo.is_of_each_request:
            return count_for_slo(db, requests or scope.requests, slo)
        return count_for_whole(db, scope, slo, slos)

    return [judge_counts(slo, count(slo), generator.limited, bool(generator.gaps)) for slo in slos]


def judge_run(run: Run, counts: OutcomeCounts, generator: GeneratorFigures, slos: Sequence[SloResult]) -> RunVerdict:
    """A missed SLO fails a run. Otherwise any problem makes it unknown, and it passes only by meeting SLOs."""
    is_our_load = run.source not in OBSERVED
    found = {
        RunProblem.INTERRUPTED: is_our_load and run.status is RunStatus.INTERRUPTED,
        RunProblem.GENERATOR_LIMITED: generator.limited,
        RunProblem.NONE_SUCCEEDED: not counts.ok and (is_our_load or counts.requests),
        RunProblem.MOSTLY_FAILED: is_our_load and 0 < counts.ok < counts.failed + counts.stalled,
    }
    problems = [problem for problem, is_found in found.items() if is_found]
    verdicts = [result.verdict for result in slos] + [Verdict.UNKNOWN for _ in problems]
    return RunVerdict(worst_of(verdicts), problems)
