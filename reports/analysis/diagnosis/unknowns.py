"""What a post-mortem says of all that it did not find: what is ruled out, what is not checked, and what it doubts.

A code is ruled out only if the evidence for it was there, and nothing happened that it might explain.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reports.analysis.diagnosis.attribution import REAL_SHARE
from reports.analysis.diagnosis.blame import SILENCES, Blamer, is_a_wait
from reports.analysis.diagnosis.causes import CAUSES
from reports.analysis.diagnosis.codes import Doubt, HarmKind, Need, Reason
from reports.analysis.diagnosis.codes import FindingCode as Code
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, NotChecked, RuledOut, overlaps, ruled_out_if
from reports.analysis.diagnosis.harms.cold_start import may_be_a_cold_start
from reports.analysis.diagnosis.harms.harm import SlowHarm
from reports.analysis.diagnosis.harms.long_prefill import may_be_a_long_prefill
from reports.analysis.diagnosis.harms.slow import SlowSearch
from reports.analysis.diagnosis.harms.slow_spans import could_find_slow
from reports.analysis.diagnosis.incidents import Incident
from reports.analysis.diagnosis.thresholds import FEWEST_REQUESTS
from telemetry.figures.clients import UNNAMED
from telemetry.figures.scope import Scope, is_pruned
from telemetry.records import EventCode
from telemetry.results import Figures
from telemetry.service.spells import FEWEST_FAILURES, Sign

SLOW_CAUSES = (*dict.fromkeys(cause.code for cause in CAUSES), Code.GPU_CONTENTION)
WAITS = (Code.STALL, Code.COLD_START, Code.LONG_PREFILL)
_NOT_ON_AN_FPGA = (*WAITS, Code.CACHE_LOSS, Code.GPU_CONTENTION, Code.LOST_CAPACITY, Code.NETWORK_DELAY)
_QUIET_FAILED_SHARE = 0.01
_QUIET_FLAWED_SHARE = 0.001  # as many as may be flagged in error


def not_found(blamer: Blamer, slow: SlowSearch) -> Iterator[RuledOut | NotChecked]:
    """For the harms and the causes of slowness. Each check speaks for its own codes."""
    left_open = set(_left_open(blamer, slow))
    for result in (*_of_harms(blamer), *_of_slow_causes(blamer)):
        if not (blamer.context.is_fpga and result.code in _NOT_ON_AN_FPGA):
            is_open = isinstance(result, RuledOut) and result.code in left_open
            yield NotChecked(result.code, Need.CLEARER_SPAN) if is_open else result


def _of_harms(blamer: Blamer) -> Iterator[RuledOut | NotChecked]:
    context, traffic = blamer.context, blamer.context.traffic
    need = Need.REQUESTS_BESIDES_HEALTH if context.has("samples", "healthy") else Need.REQUESTS_OR_FPGA_LOG
    yield ruled_out_if(len(traffic) or context.has("fpga_samples", "inferences_total > 0"), Code.OUTAGE, need)
    yield ruled_out_if(len(traffic), Code.ERRORS, Need.REQUESTS)
    is_checked = context.has("requests", "checked") or context.has("probes", "is_right NOT NULL")
    yield ruled_out_if(is_checked, Code.BAD_REPLIES, Need.CHECKED_REPLIES)
    are_scraped = len(context.replicas) > 1 and context.readings.has_counters
    yield ruled_out_if(are_scraped or (len(traffic.replicas) > 1 and context.lanes), Code.STALL, Need.REPLICAS_NAMED)
    is_sized = np.isfinite(np.fmax(traffic.prompt_tokens, traffic.request_bytes)).any()
    yield ruled_out_if(is_sized, Code.LONG_PREFILL, Need.SIZES)
    yield ruled_out_if(context.lanes, Code.COLD_START, Need.TIMED_REQUESTS)
    for harm in (harm for harm in blamer.harms if harm.spell and harm.spell.is_flawed and harm.spell.failed):
        yield from (RuledOut(code, reason=Reason.OTHER_CAUSE) for code in (Code.ERRORS, Code(harm.kind)))


def _of_slow_causes(blamer: Blamer) -> Iterator[RuledOut | NotChecked]:
    """A cause is ruled out if nothing was slow, or if it was measured wherever something was, and was small."""
    context, was_slow = blamer.context, any(isinstance(harm, SlowHarm) for harm in blamer.harms)
    needs = {cause.code: cause.needs(context) for cause in CAUSES}
    needs[Code.GPU_CONTENTION] = None if context.has("gpu_processes") else Need.GPU_PROCESSES
    if not (was_slow or could_find_slow(context)):
        needs = dict.fromkeys(needs, Need.TIMED_REQUESTS)
    for code, need in needs.items():
        share = max((one.largest_shares.get(code, 0) for one in blamer.attributions.values()), default=0)
        if need or share >= REAL_SHARE:
            yield NotChecked(code, need or Need.CLEARER_SPAN)
        else:
            yield RuledOut(code, (share,), Reason.SMALL_SHARE if was_slow else Reason.NOT_SEEN)


def _left_open(blamer: Blamer, slow: SlowSearch) -> Iterator[Code]:
    """The codes that might explain something that did happen."""
    context, harms = blamer.context, blamer.harms
    is_stray = np.ones(len(context.failures), bool)
    for harm in harms:
        is_stray[harm.failed] = False
    waits = [harm for harm in harms if harm.spell and is_a_wait(context, harm)]
    # A request that was never answered does not show how fast the server was, or whether it had stopped.
    has_long_waits = waits or context.failures.is_silent[is_stray].sum() >= FEWEST_FAILURES
    is_unsure = any(isinstance(harm, SlowHarm) and not one.is_clear for harm, one in blamer.attributions.items())
    may_explain = {
        SLOW_CAUSES: has_long_waits or is_unsure or slow.unproven or slow.one_client,
        SILENCES: is_unsure or any(harm.kind is HarmKind.ERRORS for harm in waits),
        WAITS: slow.unproven,
        (Code.ERRORS,): is_stray.any() or any(len(harm.failed) for harm in waits),
        (Code.STALL,): context.timeline.has_silent_replica,
        (Code.COLD_START,): harms and any(may_be_a_cold_start(lane, harms) for lane in context.lanes),
        (Code.LONG_PREFILL,): any(may_be_a_long_prefill(context, lane, harms) for lane in context.lanes),
    }
    return (code for codes, may in may_explain.items() if may for code in codes)


def accounts(
    results: Sequence[CheckResult], told: Sequence[Incident], everywhere: Sequence[Incident]
) -> tuple[list[RuledOut], list[NotChecked]]:
    """For each code that was not found in the span, why not. Not being checked outweighs being ruled out."""

    def codes_of(incidents: Sequence[Incident]) -> set[Code]:
        codes = {finding.code for incident in incidents for finding in incident.findings}
        return codes | {Code.RESTART} if Code.RESTART_LOOP in codes else codes

    seen = {result.code for result in results if isinstance(result, Finding)}
    found = codes_of(told) | seen & {Code.GENERATOR_LIMITED}
    unchecked: dict[Code, NotChecked] = {}
    for result in (result for result in results if isinstance(result, NotChecked)):
        if result.error or not (result.code in found or result.code in unchecked):  # a crash is always told
            unchecked[result.code] = result
    cleared = {result.code: result for result in results if isinstance(result, RuledOut)}
    # A check may find what is then left out, such as a knee that an incident only mimicked.
    cleared |= {code: RuledOut(code, reason=Reason.OTHER_CAUSE) for code in seen}
    cleared |= {code: RuledOut(code, reason=Reason.OUTSIDE_THE_SPAN) for code in codes_of(everywhere) & cleared.keys()}
    ruled_out = [cleared[code] for code in sorted(cleared.keys() - found - unchecked.keys())]
    return ruled_out, [unchecked[code] for code in sorted(unchecked)]


def doubts(
    context: CheckContext, slow: SlowSearch, asked: Scope, incidents: Sequence[Incident], has_crashed: bool
) -> list[Doubt]:
    """Why the span that was asked for is not called quiet, even if it has no incident."""
    totals, generator = context.figures.totals, context.figures.generator
    span_s = asked.since_s or -math.inf, asked.until_s or math.inf
    hidden, timeline = context.figures.hidden_failures, context.timeline
    suspected = [spell for spell in timeline.suspected if overlaps(*span_s, [spell])]
    suspected = [spell for spell in suspected if not overlaps(spell.start_s, spell.end_s, incidents)]
    told = sum(i.requests_affected or 0 for i in incidents if i.cause.code is Code.BAD_REPLIES)
    flawed = sum(context.figures.flaws.values()) - told
    is_untimed = totals.ok and not totals.latency_ms.count
    can_judge = has_crashed or (totals.latency_ms.count >= FEWEST_REQUESTS and could_find_slow(context))
    are_many_cut = hidden.broken_off > _QUIET_FAILED_SHARE * totals.requests
    found = {
        Doubt.NO_REQUESTS: not totals.requests,
        Doubt.NO_TIMINGS: is_untimed,
        Doubt.TOO_FEW_REQUESTS: totals.requests and not (is_untimed or can_judge),
        Doubt.ONE_CLIENT_SLOW: overlaps(*span_s, slow.one_client),
        Doubt.SLOW_SPELLS: overlaps(*span_s, slow.unproven),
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
