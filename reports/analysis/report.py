"""A run's figures, with the verdicts on them."""

import math
import time
from collections.abc import Sequence

import msgspec

from reports.analysis.capacity.results import Ceiling
from reports.analysis.capacity.stored import stored_ceiling
from reports.analysis.check.results import Check, stored_check
from reports.analysis.grid import Grid, stored_grid
from reports.analysis.slo_verdict import while_unanswered
from reports.analysis.verdicts import RunVerdict, judge_rows, judge_run, judge_slos, own_slos
from telemetry.errors import BadInput, CannotMeasure
from telemetry.figures.scope import Scope, pruned_before_s
from telemetry.figures.slos import goodput
from telemetry.figures.summary import summarize
from telemetry.records import Run, RunSource, RunStatus
from telemetry.results import Figures, Goodput, SloReason, SloResult, Verdict
from telemetry.service.open_requests import as_if_cut
from telemetry.service.spells import Present
from telemetry.slo import Slo
from telemetry.store.db import Db
from telemetry.store.kept import kept_report

_RECENT_END_S = 60  # a span that ended less than this long ago is taken to ask about the present
_PRESENT_LOOKBACK_S = 3600  # how much of a live run is read to find its present state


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
    model: str | None = None  # if only its requests count
    present: Present | None = None  # if it is still going
    ceiling: Ceiling | None = None
    grid: Grid | None = None
    check: Check | None = None

    @property
    def verdict(self) -> Verdict | None:
        """The run's, if any SLO was asked of it."""
        return self.run_verdict.verdict if self.slos else None

    @property
    def has_data(self) -> bool:
        return self.figures.has_data or bool(self.grid and self.grid.is_imported)

    @property
    def run_verdict(self) -> RunVerdict:
        figures = self.figures
        short_replies = figures.hidden_failures.short_replies
        return judge_run(self.run, figures.outcome_counts, figures.generator, short_replies, self.slos)


def run_report(
    db: Db, run: Run, scope: Scope, slos: Sequence[Slo] = (), with_peaks: bool = True, with_present: bool = True
) -> Report:
    """Without `slos`, the run's own are judged."""
    if scope.run_ids == (run.run_id,) and (kept := kept_report(db, run.run_id)):
        if slos or scope != Scope.of(run):
            raise CannotMeasure(f"The rows of {run.run_id} were pruned. Only its plain report is left.")
        return Report(run=run, **msgspec.structs.asdict(kept), is_kept_copy=True)
    if foreign := [slo for slo in slos if not slo.covers_model(scope.model)]:
        raise BadInput(f"--model {scope.model} leaves no request for --slo '{foreign[0].text}'. Drop one of the two.")
    slos = slos or [slo for slo in own_slos(run) if slo.covers_model(scope.model)]
    figures = summarize(db, scope, with_peaks=with_peaks)
    warmup = Scope(scope.run_ids, None, Scope.of(run).since_s)
    results = judge_slos(db, scope, slos, figures.generator)
    present = None
    is_about_now = (scope.until_s or math.inf) >= time.time() - _RECENT_END_S
    if run.status is RunStatus.RUNNING and with_present and is_about_now:
        present, results = _as_if_it_ended_now(db, scope, slos, figures)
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
        pruned_before_s=pruned_before_s(db, scope),
        store_error=db.unavailable,
        model=scope.model,
        present=present,
    )


def _as_if_it_ended_now(db: Db, scope: Scope, slos: Sequence[Slo], figures: Figures) -> tuple[Present, list[SloResult]]:
    """Figures of ended requests stand still when the server hangs, so the open ones count too."""
    # These load NumPy, which the report of a finished run does not need.
    from telemetry.service.requests import with_open
    from telemetry.service.timeline import timeline_of

    now_s = time.time()
    timeline = timeline_of(db, scope.within(now_s - _PRESENT_LOOKBACK_S, None), is_live=True)
    present = timeline.present(now_s)
    cut = [as_if_cut(request, 0, request.request_id in present.hanging) for request in timeline.requests.still_open]
    results = judge_slos(db, scope, slos, figures.generator, with_open(db, scope.requests, cut))
    return present, list(map(while_unanswered, results)) if present.unserved else results


def report_with_results(db: Db, run: Run, scope: Scope, slos: Sequence[Slo] = ()) -> Report:
    return with_results(db, run_report(db, run, scope, slos), scope)


def with_results(db: Db, report: Report, scope: Scope) -> Report:
    """The report of a whole ceiling has its steps too, that of a grid its cells, and that of a check its answers."""
    run = report.run
    if scope != Scope.of(run):
        return report
    if run.source is RunSource.CEILING:
        report.ceiling = stored_ceiling(db, run)
    elif run.source is RunSource.GRID:
        report.grid = stored_grid(db, run)
    elif run.source is RunSource.CHECK:
        report.check = stored_check(db, run)
    return report


def stored_run_verdict(db: Db, run: Run) -> RunVerdict:
    """A whole run's `run_verdict`, without the cost of its report."""
    if kept_report(db, run.run_id):
        return run_report(db, run, Scope.of(run)).run_verdict
    return judge_rows(db, run, Scope.of(run), own_slos(run))
