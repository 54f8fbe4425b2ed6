"""A run's figures, with the verdicts on them."""

from collections.abc import Sequence

import msgspec

from reports.analysis.capacity.results import Ceiling
from reports.analysis.capacity.stored import stored_ceiling
from reports.analysis.grid import Grid, stored_grid
from reports.analysis.slo_verdict import worst_of
from reports.analysis.verdicts import RunVerdict, judge_run, judge_slos, own_slos
from telemetry.errors import CannotMeasure
from telemetry.figures.generator import generator_figures
from telemetry.figures.scope import Scope
from telemetry.figures.slos import goodput
from telemetry.figures.summary import summarize
from telemetry.figures.totals import outcome_counts
from telemetry.records import Run, RunSource
from telemetry.results import Figures, Goodput, OutcomeCounts, SloReason, SloResult, Verdict
from telemetry.slo import Slo
from telemetry.store.db import Db
from telemetry.store.kept import pruning_of


class Report(msgspec.Struct, kw_only=True):
    run: Run
    figures: Figures
    slos: list[SloResult]
    goodput: Goodput | None
    notes: list[str]  # as stored with the run
    warmup_requests: int | None = None  # stored, and left out of the figures
    pruned_before_s: float | None = None  # if some of the rows that it should count are gone
    is_kept_copy: bool = False  # all of the rows are gone, and this was kept in their place
    store_error: str | None = None  # why it comes from the run's journal
    run_error: str | None = None  # why the run broke off, if it has only just done so
    ceiling: Ceiling | None = None
    grid: Grid | None = None

    @property
    def slo_verdict(self) -> Verdict | None:
        return worst_of(result.verdict for result in self.slos)

    @property
    def run_verdict(self) -> RunVerdict:
        totals = self.figures.totals
        counts = OutcomeCounts(totals.requests, totals.ok, totals.failed, totals.stalled)
        return judge_run(self.run, counts, self.figures.generator, self.slos)


def run_report(db: Db, run: Run, scope: Scope, slos: Sequence[Slo] = (), with_peaks: bool = True) -> Report:
    """Without `slos`, the run's own are judged."""
    pruning = pruning_of(db, run.run_id)
    if pruning and (kept := pruning.report) and scope.run_ids == (run.run_id,):
        if slos or scope != Scope.of(run):
            raise CannotMeasure(f"The rows of {run.run_id} were pruned. Only its plain report is left.")
        return Report(
            run=run, figures=kept.figures, slos=kept.slos, goodput=kept.goodput, notes=kept.notes, is_kept_copy=True
        )
    slos, figures = slos or own_slos(run), summarize(db, scope, with_peaks=with_peaks)
    warmup, results = Scope(scope.run_ids, None, Scope.of(run).since_s), judge_slos(db, scope, slos, figures.generator)
    good = goodput(db, scope, slos, figures.totals.duration_s) if slos else None
    unmeasured = (SloReason.NOT_MEASURED, SloReason.MOSTLY_UNMEASURED)
    if any(result.reason in unmeasured for result in results if result.slo.is_of_each_request):
        good = Goodput(None, None, None)
    return Report(
        run=run,
        figures=figures,
        slos=results,
        goodput=good,
        notes=run.known_settings.notes,
        warmup_requests=db.value(f"SELECT count(*) FROM {warmup.requests}") if run.known_settings.warmup_s else None,
        pruned_before_s=pruning.before_s if pruning and (scope.since_s or 0) < pruning.before_s else None,
        store_error=db.unavailable,
    )


def report_with_ceiling(db: Db, run: Run, scope: Scope, slos: Sequence[Slo] = ()) -> Report:
    return with_results(db, run_report(db, run, scope, slos), scope)


def with_results(db: Db, report: Report, scope: Scope) -> Report:
    """The report of a whole ceiling has its steps too, and that of a grid its cells."""
    run = report.run
    if run.source is RunSource.CEILING and scope == Scope.of(run):
        report.ceiling = stored_ceiling(db, run)
    if run.source is RunSource.GRID and scope == Scope.of(run):
        report.grid = stored_grid(db, run)
    return report


def stored_run_verdict(db: Db, run: Run) -> RunVerdict:
    """A whole run's `run_verdict`, without the cost of its report."""
    if (pruning := pruning_of(db, run.run_id)) and pruning.report:
        return run_report(db, run, Scope.of(run)).run_verdict
    scope = Scope.of(run)
    generator = generator_figures(db, scope)
    return judge_run(run, outcome_counts(db, scope), generator, judge_slos(db, scope, own_slos(run), generator))
