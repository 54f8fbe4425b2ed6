"""Runs the steps of a diagnosis, and says what could not be seen.

The search always covers the runs as a whole, up to a day on either side of the span that was asked for. That span only
chooses which incidents are told, so zooming in on one does not make it its own baseline.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from reports.analysis.capacity.ceiling import headroom
from reports.analysis.capacity.results import Ceiling, Headroom
from reports.analysis.capacity.stored import latest_ceiling
from reports.analysis.diagnosis.attribution import REAL_SHARE
from reports.analysis.diagnosis.blame import SILENCES, Blamer, is_a_wait
from reports.analysis.diagnosis.causes import CAUSES
from reports.analysis.diagnosis.checks import CHECKS
from reports.analysis.diagnosis.codes import Doubt, FindingCode, HarmKind, Need, Reason
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, NotChecked, RuledOut, Spanning, overlaps
from reports.analysis.diagnosis.harms.bad_replies import without_bad_replies
from reports.analysis.diagnosis.harms.cold_start import cold_starts, without_cold_start
from reports.analysis.diagnosis.harms.errors import scattered_failures
from reports.analysis.diagnosis.harms.harm import Harm, SlowHarm
from reports.analysis.diagnosis.harms.long_prefill import long_prefills, without_long_prefill
from reports.analysis.diagnosis.harms.slow import SlowSearch, find_slow
from reports.analysis.diagnosis.harms.slow_spans import could_find_slow
from reports.analysis.diagnosis.harms.unserved import harms_of_the_timeline, without_outage, without_stall
from reports.analysis.diagnosis.impact import Impact, impact_of
from reports.analysis.diagnosis.incidents import Incident, find_incidents, severity
from reports.analysis.diagnosis.remedies import Trial, trials
from reports.analysis.diagnosis.thresholds import FEWEST_REQUESTS, Thresholds
from reports.analysis.report import Report, run_report
from telemetry.errors import BadInput, CannotMeasure
from telemetry.figures.clients import UNNAMED
from telemetry.figures.models import scope_for_ceiling
from telemetry.figures.scope import Scope, is_pruned
from telemetry.figures.series import Series, extent
from telemetry.figures.summary import summarize
from telemetry.records import EventCode, LoadModel, Run, RunSource, ServerProtocol
from telemetry.results import Figures
from telemetry.service.spells import FEWEST_FAILURES, Sign
from telemetry.store.db import Db
from telemetry.units import DAY_S

T = TypeVar("T")
_QUIET_FAILED_SHARE = 0.01
_QUIET_FLAWED_SHARE = 0.001  # as many as may be flagged in error
_MOST_ERROR_CHARS = 250
_NOT_ON_AN_FPGA = (
    FindingCode.CACHE_LOSS,
    FindingCode.GPU_CONTENTION,
    FindingCode.LOST_CAPACITY,
    FindingCode.NETWORK_DELAY,
)
_OF_THE_TIMELINE = (FindingCode.OUTAGE, FindingCode.ERRORS, FindingCode.STALL, FindingCode.BAD_REPLIES)
_OF_HARMS = (*_OF_THE_TIMELINE, FindingCode.LONG_PREFILL, FindingCode.COLD_START)
_SLOW_CAUSES = (*dict.fromkeys(code for cause in CAUSES for code in cause.codes), FindingCode.GPU_CONTENTION)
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
    caveats = [r for r in search.results if isinstance(r, Finding) and r.code is FindingCode.GENERATOR_LIMITED]
    ruled_out, not_checked = _accounts(search.results, incidents, everywhere, caveats)
    targets = {run.target for run in runs if run.source is not RunSource.CEILING} - {None}
    target = targets.pop() if len(targets) == 1 else None
    ceiling = latest_ceiling(db, target) if target else None
    downtime_known = all(item.code is not FindingCode.OUTAGE for item in not_checked)
    return Diagnosis(
        context=context,
        runs=runs,
        asked=scope,
        span_s=span_s,
        report=report.result(),
        incidents=incidents,
        caveats=caveats,
        ruled_out=ruled_out,
        not_checked=not_checked,
        doubts=search.doubts(scope, span_s, incidents),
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

    def _guarded(self, codes: Sequence[FindingCode], step: Callable[[], T]) -> T | None:
        """A broken step must cost only itself, and must never count as having ruled anything out."""
        try:
            return step()
        except Exception as error:
            self._crashed(codes, error)
            return None

    def _crashed(self, codes: Sequence[FindingCode], error: Exception) -> None:
        why = f"{type(error).__name__}: {error}"[:_MOST_ERROR_CHARS]
        self.results += [NotChecked(code, Need.MENDED_CHECK, error=why) for code in codes]

    def incidents(self) -> list[Incident]:
        context = self.context
        for check in CHECKS:
            if check.runs_on_fpga or not context.is_fpga:
                self.results += self._guarded(check.codes, functools.partial(_listed, check.run, context)) or []
        findings = [r for r in self.results if isinstance(r, Finding) and r.code is not FindingCode.GENERATOR_LIMITED]
        harms = self._guarded(_OF_THE_TIMELINE, lambda: list(harms_of_the_timeline(context))) or []
        for code, find in ((FindingCode.LONG_PREFILL, long_prefills), (FindingCode.COLD_START, cold_starts)):
            harms += self._guarded([code], functools.partial(_listed, find, context)) or []
        self.slow = self._guarded(_SLOW_CAUSES, lambda: find_slow(context, harms, findings)) or SlowSearch()
        harms += self.slow.harms
        scattered = self._guarded([FindingCode.ERRORS], lambda: list(scattered_failures(context, harms))) or []
        within = [one for one in scattered if any(_is_mostly_in(one, harm) for harm in harms)]
        harms, scattered = harms + within, [one for one in scattered if one not in within]
        self.results += self._guarded(_OF_HARMS, lambda: list(self._without_findings(harms))) or []
        blamer = Blamer(context, harms, findings, functools.partial(self._crashed, _SLOW_CAUSES))
        found = find_incidents(blamer, scattered)
        self.results += self._guarded(_SLOW_CAUSES, lambda: list(self._without_slow_causes(blamer))) or []
        self.results += self._guarded((*_OF_HARMS, *_SLOW_CAUSES), lambda: list(self._left_open(blamer))) or []
        return sorted(found, key=severity)

    def _without_findings(self, harms: Sequence[Harm]) -> Iterator[RuledOut | NotChecked]:
        context = self.context
        yield without_outage(context)
        yield without_bad_replies(context)
        if len(context.traffic):
            yield RuledOut(FindingCode.ERRORS, Reason.NO_STRAY_FAILURE)
        else:
            yield NotChecked(FindingCode.ERRORS, Need.REQUESTS)
        for harm in harms:
            if harm.spell and harm.spell.is_flawed and harm.spell.failed:
                yield RuledOut(FindingCode.ERRORS, Reason.OTHER_CAUSE)
                if harm.kind is HarmKind.OUTAGE:
                    yield RuledOut(FindingCode.OUTAGE, Reason.OTHER_CAUSE)
        if not context.is_fpga:
            yield without_stall(context)
            yield without_long_prefill(context, harms)
            yield without_cold_start(context, harms)

    def _without_slow_causes(self, blamer: Blamer) -> Iterator[RuledOut | NotChecked]:
        """A cause is ruled out if nothing was slow, or if it was measured wherever something was, and was small."""
        context, slow = self.context, [harm for harm in blamer.harms if isinstance(harm, SlowHarm)]
        needs = {code: cause.needs(context) for cause in CAUSES for code in cause.codes}
        needs[FindingCode.GPU_CONTENTION] = None if context.has("gpu_processes") else Need.GPU_PROCESSES
        is_unclear = bool(blamer.unsure or self.slow.unproven or self.slow.one_client)
        for code, need in needs.items():
            share = max((one.largest_shares.get(code, 0) for one in blamer.attributions.values()), default=0)
            if context.is_fpga and code in _NOT_ON_AN_FPGA:
                continue
            if not (slow or could_find_slow(context)):
                yield NotChecked(code, Need.TIMED_REQUESTS)
            elif need or is_unclear or share >= REAL_SHARE:
                yield NotChecked(code, need or Need.CLEARER_SPAN)
            else:
                yield RuledOut(code, Reason.SMALL_SHARE, (share,)) if slow else RuledOut(code, Reason.NO_SLOW_SPAN)

    def _left_open(self, blamer: Blamer) -> Iterator[NotChecked]:
        """What was not found, and cannot be ruled out either, since something that looks like it did happen."""
        context, failures = self.context, self.context.failures
        is_stray = np.ones(len(failures), bool)
        for harm in blamer.harms:
            is_stray[harm.failed] = False
        waits = [harm for harm in blamer.harms if harm.spell and is_a_wait(context, harm)]
        # A request that was never answered does not show how fast the server was, or whether it had stopped.
        has_long_waits = bool(waits) or failures.is_silent[is_stray].sum() >= FEWEST_FAILURES
        codes = [*_SLOW_CAUSES] if has_long_waits else []
        if blamer.unsure or any(harm.kind is HarmKind.ERRORS for harm in waits):
            codes += SILENCES
        if self.slow.unproven:
            codes += [FindingCode.STALL, FindingCode.COLD_START, FindingCode.LONG_PREFILL]
        if any(len(harm.failed) for harm in waits) or is_stray.any():
            codes.append(FindingCode.ERRORS)
        cleared = {result.code for result in self.results if isinstance(result, RuledOut)}
        return (NotChecked(code, Need.CLEARER_SPAN) for code in codes if code in cleared)

    def doubts(self, asked: Scope, span_s: tuple[float, float], incidents: Sequence[Incident]) -> list[Doubt]:
        context, totals, generator = self.context, self.context.figures.totals, self.context.figures.generator
        has_crashed = any(isinstance(result, NotChecked) and result.error for result in self.results)
        is_timed = bool(totals.latency_ms.count)
        hidden, timeline = context.figures.hidden_failures, context.timeline
        suspected = [spell for spell in timeline.suspected if overlaps(*span_s, [spell])]
        suspected = [spell for spell in suspected if not overlaps(spell.start_s, spell.end_s, incidents)]
        told = sum(i.requests_affected or 0 for i in incidents if i.cause.code is FindingCode.BAD_REPLIES)
        flawed = sum(context.figures.flaws.values()) - told
        is_too_few = (
            totals.requests
            and not has_crashed
            and (is_timed or not totals.ok)
            and (totals.latency_ms.count < FEWEST_REQUESTS or not could_find_slow(context))
        )
        are_many_cut = hidden.broken_off > _QUIET_FAILED_SHARE * totals.requests
        found = {
            Doubt.NO_REQUESTS: not totals.requests,
            Doubt.NO_TIMINGS: totals.ok and not is_timed,
            Doubt.TOO_FEW_REQUESTS: is_too_few,
            Doubt.ONE_CLIENT_SLOW: overlaps(*span_s, self.slow.one_client),
            Doubt.SLOW_SPELLS: overlaps(*span_s, self.slow.unproven),
            Doubt.SCATTERED_FAILURES: stray_failures(context.figures, incidents),
            Doubt.FLAWED_REPLIES: flawed > _QUIET_FLAWED_SHARE * context.figures.checked_replies,
            Doubt.CANARY_UNANSWERED: any(c.unanswered >= FEWEST_FAILURES for c in context.figures.canaries),
            Doubt.REQUESTS_LEFT_HANGING: totals.stalled,
            Doubt.REQUESTS_STILL_OPEN: timeline.hanging,
            Doubt.LONG_WAITS: any(spell.sign is Sign.REQUESTS and spell.held and spell.is_over for spell in suspected),
            Doubt.SERVER_WENT_SILENT: any(spell.sign is Sign.SERVER_LOG for spell in suspected),
            Doubt.GENERATOR_LIMITED: generator.limited,
            Doubt.RECORDS_MISSING: generator.gaps,
            Doubt.INTERRUPTED: generator.interrupted,
            Doubt.CUT_BY_RECORDER: generator.cut_replies,
            Doubt.NOT_RECORDED: generator.unrecorded_s,
            Doubt.ROWS_PRUNED: is_pruned(context.db, asked),
            Doubt.UNREAD_FAILURES: any(unread.failed for unread in context.figures.unread_posts),
            Doubt.HIDDEN_FAILURES: hidden.logged_by_servers or hidden.unverified or hidden.cut_prompts or are_many_cut,
            Doubt.GPU_ERRORS: context.db.exists(f"FROM {asked.table('events')} WHERE code = ?", EventCode.GPU_XID),
            Doubt.CHECK_CRASHED: has_crashed,
        }
        return [doubt for doubt, is_found in found.items() if is_found]


class StrayFailures(NamedTuple):
    failed: int
    share: float
    model: str | None  # if only that model had too many


def stray_failures(figures: Figures, incidents: Sequence[Incident]) -> StrayFailures | None:
    """Those outside any incident, if they are many. A busy model must not hide another's, so each is judged too."""
    left = figures.totals.failed - sum(one.requests_failed for one in incidents)
    if left > _QUIET_FAILED_SHARE * figures.totals.requests:
        return StrayFailures(left, left / figures.totals.requests, None)
    for model, usage in figures.by_model.items():
        own = (one for one in incidents if one.service.covers_model("" if model == UNNAMED else model))
        left = usage.failed - sum(one.requests_failed for one in own)
        if left >= FEWEST_FAILURES and left > _QUIET_FAILED_SHARE * usage.requests:
            return StrayFailures(left, left / usage.requests, model)
    return None


def _is_mostly_in(part: Harm, whole: Harm) -> bool:
    return 2 * (min(part.end_s, whole.end_s) - max(part.start_s, whole.start_s)) >= part.end_s - part.start_s


def _listed(check: Callable[[CheckContext], Iterable[T]], context: CheckContext) -> list[T]:
    return list(check(context))


def _accounts(
    results: Sequence[CheckResult], told: Sequence[Incident], everywhere: Sequence[Incident], caveats: Sequence[Finding]
) -> tuple[list[RuledOut], list[NotChecked]]:
    """For each code that was not found in the span, why not. Not being checked outweighs being ruled out."""

    def codes_of(incidents: Sequence[Incident]) -> set[FindingCode]:
        codes = {finding.code for incident in incidents for finding in incident.findings}
        return codes | {FindingCode.RESTART} if FindingCode.RESTART_LOOP in codes else codes

    found = codes_of(told) | {finding.code for finding in caveats}
    elsewhere = codes_of(everywhere) - found
    # These were found by a check and then left out, such as a knee that an incident only mimicked.
    set_aside = {result.code for result in results if isinstance(result, Finding)} - found - elsewhere
    unchecked: dict[FindingCode, NotChecked] = {}
    for result in (result for result in results if isinstance(result, NotChecked)):
        is_first_need = result.code not in found and result.code not in unchecked
        if result.error or is_first_need:  # a crash is always told
            unchecked[result.code] = result
    cleared = {result.code: result for result in results if isinstance(result, RuledOut)}
    cleared |= {code: RuledOut(code, Reason.OUTSIDE_THE_SPAN) for code in elsewhere & cleared.keys()}
    cleared |= {code: RuledOut(code, Reason.OTHER_CAUSE) for code in set_aside}
    ruled_out = [cleared[code] for code in sorted(cleared.keys() - found - unchecked.keys())]
    return ruled_out, [unchecked[code] for code in sorted(unchecked)]
