"""The verdicts on a stored run: on each of its SLOs, and on the run as a whole."""

from collections.abc import Sequence
from enum import StrEnum

import msgspec

from reports.analysis.slo_verdict import judge_counts, without_pass, worst_of
from telemetry.figures.generator import generator_figures
from telemetry.figures.hidden import short_replies
from telemetry.figures.scope import Scope
from telemetry.figures.slos import count_for_slo, count_for_whole
from telemetry.figures.totals import outcome_counts
from telemetry.records import OBSERVED, Run, RunSource, RunStatus
from telemetry.results import GeneratorFigures, OutcomeCounts, ShortReplies, SloCounts, SloReason, SloResult, Verdict
from telemetry.slo import Slo, parse_slo
from telemetry.store.access import list_runs
from telemetry.store.db import Db


class RunProblem(StrEnum):
    """What keeps a run from passing, whatever its SLOs say."""

    INTERRUPTED = "interrupted"
    RECORDS_MISSING = "records_missing"
    FAILURES_HIDDEN = "failures_hidden"
    GENERATOR_LIMITED = "generator_limited"
    NONE_SUCCEEDED = "none_succeeded"
    MOSTLY_FAILED = "mostly_failed"
    MOSTLY_OTHER_WORK = "mostly_other_work"


class RunVerdict(msgspec.Struct):
    verdict: Verdict | None  # None: nothing was asked of it, and it has no problem
    problems: list[RunProblem]

    @property
    def is_broken(self) -> bool:
        breaking = {RunProblem.INTERRUPTED, RunProblem.RECORDS_MISSING, RunProblem.NONE_SUCCEEDED}
        return not breaking.isdisjoint(self.problems)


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

    results = [judge_counts(slo, count(slo), generator.limited, bool(generator.gaps)) for slo in slos]
    predicted_runs = list_runs(db, f"{scope.runs} AND source = ?", RunSource.PREDICT) if results else []
    for run in predicted_runs:
        # A prediction's rows are one outcome of many, so they pass only an SLO that its whole interval met.
        met = run.known_settings.surely_met
        results = [r if r.rule in met else without_pass(r, SloReason.ONLY_PREDICTED) for r in results]
    if generator.interrupted:
        return [without_pass(result, SloReason.INTERRUPTED) for result in results]
    if results and short_replies(db, scope):
        return [without_pass(result, SloReason.FAILURES_HIDDEN) for result in results]
    return results


def judge_run(
    run: Run,
    counts: OutcomeCounts,
    generator: GeneratorFigures,
    short: Sequence[ShortReplies],
    slos: Sequence[SloResult],
) -> RunVerdict:
    """A missed SLO fails a run. Otherwise any problem makes it unknown, and it passes only by meeting SLOs."""
    is_our_load = run.source not in OBSERVED
    found = {
        RunProblem.INTERRUPTED: generator.interrupted or run.status is RunStatus.INTERRUPTED,
        RunProblem.RECORDS_MISSING: generator.gaps,
        RunProblem.FAILURES_HIDDEN: short,
        RunProblem.GENERATOR_LIMITED: generator.limited,
        RunProblem.NONE_SUCCEEDED: not counts.ok and (is_our_load or counts.requests),
        RunProblem.MOSTLY_FAILED: is_our_load and 0 < counts.ok < counts.failed + counts.stalled,
        RunProblem.MOSTLY_OTHER_WORK: 2 * counts.other_work > counts.ok,
    }
    problems = [problem for problem, is_found in found.items() if is_found]
    verdicts = [result.verdict for result in slos] + [Verdict.UNKNOWN for _ in problems]
    return RunVerdict(worst_of(verdicts), problems)


def judge_rows(db: Db, run: Run, scope: Scope, slos: Sequence[Slo]) -> RunVerdict:
    """The verdict that a report would give, without the cost of its figures."""
    generator = generator_figures(db, scope)
    results = judge_slos(db, scope, slos, generator)
    return judge_run(run, outcome_counts(db, scope), generator, short_replies(db, scope), results)
