"""Runs the steps of a diagnosis.

The search always covers the runs as a whole, up to a day on either side of the span that was asked for. That span only
chooses which incidents are told, so zooming in on one does not make it its own baseline.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from reports.analysis.capacity.ceiling import headroom
from reports.analysis.capacity.results import Ceiling, Headroom
from reports.analysis.capacity.stored import latest_ceiling
from reports.analysis.diagnosis.blame import Blamer
from reports.analysis.diagnosis.checks import CHECKS
from reports.analysis.diagnosis.codes import Doubt, FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, NotChecked, RuledOut, Spanning, overlaps
from reports.analysis.diagnosis.harms.cold_start import cold_starts
from reports.analysis.diagnosis.harms.errors import scattered_failures
from reports.analysis.diagnosis.harms.harm import Harm
from reports.analysis.diagnosis.harms.long_prefill import long_prefills
from reports.analysis.diagnosis.harms.slow import SlowSearch
from reports.analysis.diagnosis.harms.unserved import harms_of_the_timeline
from reports.analysis.diagnosis.impact import Impact, impact_of
from reports.analysis.diagnosis.incidents import Incident, find_incidents, severity
from reports.analysis.diagnosis.remedies import Trial, trials
from reports.analysis.diagnosis.thresholds import Thresholds
from reports.analysis.diagnosis.unknowns import SLOW_CAUSES, WAITS, accounts, doubts, not_found
from reports.analysis.report import Report, run_report
from telemetry.errors import BadInput, CannotMeasure
from telemetry.figures.models import scope_for_ceiling
from telemetry.figures.scope import Scope, is_pruned
from telemetry.figures.series import Series, extent
from telemetry.figures.summary import summarize
from telemetry.records import LoadModel, Run, RunSource, ServerProtocol
from telemetry.store.db import Db
from telemetry.units import DAY_S

T = TypeVar("T")
_MOST_ERROR_CHARS = 250
_OF_THE_TIMELINE = (FindingCode.OUTAGE, FindingCode.ERRORS, FindingCode.STALL, FindingCode.BAD_REPLIES)
_MOST_TRIED = 12  # incidents whose remedies are replayed
# How much is read from before the search, to show how fast the target can be.
_EARLIER_REQUESTS = 1500
_EARLIER_DAYS = 7


@dataclass
class Diagnosis:
    context: CheckContext
    runs: Sequence[Run]
    asked: Scope
    span_s: tuple[float, float]
    report: Report
    incidents: list[Incident]  # worst first
    caveats: list[Finding]  # on the figures, and no incident of the server's
    ruled_out: list[RuledOut]
    not_checked: list[NotChecked]
    doubts: list[Doubt]
    impact: Impact
    ceiling: Ceiling | None  # the latest of the runs' target
    headroom: Headroom | None
    target: str | None

    @property
    def is_quiet(self) -> bool:
        return not (self.incidents or self.doubts)

    @functools.cached_property
    def told_span_s(self) -> tuple[float, float]:
        """An incident is told whole, even where it reaches past the span that was asked for."""
        parts: list[Spanning] = [*self.incidents, *(f for incident in self.incidents for f in incident.findings)]
        start_s = min([self.span_s[0], *(part.start_s for part in parts)])
        end_s = max([self.span_s[1], *(part.end_s for part in parts)])
        return start_s, end_s

    @functools.cached_property
    def searched_span_s(self) -> tuple[float, float]:
        return extent(self.context.db, self.context.scope) or self.span_s

    @functools.cached_property
    def trials(self) -> dict[int, list[Trial]]:
        """By the identity of each incident's cause. Each takes several replays, so only the worst have them."""
        return {id(incident.cause): trials(self.context, incident) for incident in self.incidents[:_MOST_TRIED]}

    def series(self, start_s: float, end_s: float) -> Series:
        """For a chart of that span. A rate needs the reading before the span's first."""
        margin_s = 2 * self.context.step_s
        return Series(self.context.db, self.context.during(start_s - margin_s, end_s + margin_s), start_s, end_s)


def diagnose(
    db: Db,
    runs: Sequence[Run],
    scope: Scope,
    limits: Thresholds | None = None,
    is_live: bool = False,
    earlier: Scope | None = None,
) -> Diagnosis:
    """A live search is one of many in a day. It goes without the report's peaks, which are costly.

    `earlier` has requests that show how fast the target can be. By default they are its latest before the search.
    """
    if runs[0].is_predicted:
        raise BadInput(
            f"{runs[0].title} is a prediction, so nothing happened in it. 'tidegauge report' has its figures."
        )
    whole = Scope.of(runs[0]) if len(runs) == 1 else Scope(scope.run_ids)
    searched = whole.within(scope.since_s and scope.since_s - DAY_S, scope.until_s and scope.until_s + DAY_S)
    if (span_s := _span_s(db, scope, searched)) is None:
        if is_pruned(db, scope):
            raise CannotMeasure("The rows of that run or span were pruned. 'tidegauge report' has what was kept.")
        raise CannotMeasure("There is nothing to explain: no requests, readings or events in that run or span.")
    is_fpga = {run.protocol for run in runs if run.protocol} == {ServerProtocol.FPGA}
    is_closed_load = any(run.known_settings.load_model in (LoadModel.USERS, LoadModel.LOCUST) for run in runs)
    with ThreadPoolExecutor(1) as helper:  # much of the search runs on one core
        report = helper.submit(db.beside, run_report, runs[0], scope, (), not is_live, not is_live)
        earlier = earlier or earlier_scope(db, runs[0], searched.since_s or (extent(db, searched) or span_s)[0])
        context = CheckContext(db, searched, report, is_fpga, is_closed_load, limits or Thresholds(), is_live, earlier)
        search = _Search(context)
        everywhere = search.incidents()
    since_s, until_s = scope.since_s or -math.inf, scope.until_s or math.inf
    incidents = [found for found in everywhere if overlaps(since_s, until_s, [found, *found.findings])]
    incidents = [found for found in incidents if found.service.covers_model(scope.model)]
    ruled_out, not_checked = accounts(search.results, incidents, everywhere)
    targets = {run.target for run in runs if run.source is not RunSource.CEILING} - {None}
    target = targets.pop() if len(targets) == 1 else None
    ceiling = latest_ceiling(db, target) if target else None
    downtime_known = all(one.code is not FindingCode.OUTAGE or one.need is Need.CLEARER_SPAN for one in not_checked)
    return Diagnosis(
        context=context,
        runs=runs,
        asked=scope,
        span_s=span_s,
        report=report.result(),
        incidents=incidents,
        caveats=[one for one in search.findings if one.code is FindingCode.GENERATOR_LIMITED],
        ruled_out=ruled_out,
        not_checked=not_checked,
        doubts=doubts(context, search.slow, scope, incidents, has_crashed=any(item.error for item in not_checked)),
        impact=impact_of(context, scope, incidents, downtime_known),
        ceiling=ceiling,
        headroom=_headroom(db, scope, ceiling, report.result()) if ceiling else None,
        target=target or runs[0].target,
    )


def earlier_scope(db: Db, run: Run, before_s: float) -> Scope | None:
    """The latest requests of the same kind of run, at the same target."""
    alike = db.tuples(
        """SELECT run_id FROM runs WHERE (target = $1 OR run_id = $2) AND source = $3
            AND scenario IS NOT DISTINCT FROM $4""",
        run.target, run.run_id, run.source, run.scenario,
    )  # fmt: skip
    scope = Scope(tuple(run_id for (run_id,) in alike)).within(before_s - _EARLIER_DAYS * DAY_S, before_s - 0.001)
    latest = f"SELECT sent_at FROM {scope.requests} ORDER BY sent_at DESC LIMIT {_EARLIER_REQUESTS}"
    since_s = alike and db.value(f"SELECT epoch(min(sent_at)) FROM ({latest})")
    return scope.within(since_s, None) if since_s else None


def _headroom(db: Db, scope: Scope, ceiling: Ceiling, report: Report) -> Headroom:
    is_mixed = len(report.figures.by_model) > 1 and (own := scope_for_ceiling(db, scope, ceiling.run)) != scope
    return headroom(ceiling, (summarize(db, own, by_kind=False) if is_mixed else report.figures).peaks)


def _span_s(db: Db, scope: Scope, searched: Scope) -> tuple[float, float] | None:
    """A span with no rows may still lie within an incident, such as a time when the server logged nothing."""
    if span_s := extent(db, scope):
        return span_s
    around = extent(db, searched)
    is_within = around and scope.since_s and scope.until_s and around[0] <= scope.since_s and scope.until_s <= around[1]
    return (scope.since_s or 0, scope.until_s or 0) if is_within else None


@dataclass
class _Search:
    context: CheckContext
    results: list[CheckResult] = field(default_factory=list)
    slow: SlowSearch = field(default_factory=SlowSearch)

    @property
    def findings(self) -> list[Finding]:
        return [result for result in self.results if isinstance(result, Finding)]

    def _guarded(self, codes: Sequence[FindingCode], step: Callable[..., Iterable[T]], *arguments: object) -> list[T]:
        """A broken step must cost only itself, and must never count as having ruled anything out."""
        try:
            return list(step(*arguments))
        except Exception as error:
            why = f"{type(error).__name__}: {error}"[:_MOST_ERROR_CHARS]
            self.results += [NotChecked(code, Need.MENDED_CHECK, error=why) for code in codes]
            return []

    def incidents(self) -> list[Incident]:
        context = self.context
        for check in (check for check in CHECKS if check.runs_on_fpga or not context.is_fpga):
            self.results += self._guarded(check.codes, check.run, context)
        findings = [finding for finding in self.findings if finding.code is not FindingCode.GENERATOR_LIMITED]
        harms = self._guarded(_OF_THE_TIMELINE, harms_of_the_timeline, context)
        harms += self._guarded([FindingCode.LONG_PREFILL], long_prefills, context)
        harms += self._guarded([FindingCode.COLD_START], cold_starts, context)
        harms += self._guarded(SLOW_CAUSES, self.slow.harms, context, harms, findings)
        scattered = self._guarded([FindingCode.ERRORS], scattered_failures, context, harms)
        harms += [one for one in scattered if any(_is_mostly_in(one, harm) for harm in harms)]
        blamer = Blamer(context, harms, findings, functools.partial(self._guarded, SLOW_CAUSES))
        found = find_incidents(blamer, [one for one in scattered if one not in harms])
        self.results += self._guarded((*_OF_THE_TIMELINE, *WAITS, *SLOW_CAUSES), not_found, blamer, self.slow)
        return sorted(found, key=severity)


def _is_mostly_in(part: Harm, whole: Harm) -> bool:
    return 2 * (min(part.end_s, whole.end_s) - max(part.start_s, whole.start_s)) >= part.end_s - part.start_s
