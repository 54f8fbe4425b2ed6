"""A replica holds requests and gives no output.

A replica shows life when it gives a first token, ends a reply, or keeps a stream flowing. A gap in those signs is a
stall if the requests that it held through the gap were all long overdue. When every replica that had work stalled at
once, nothing was served, and it is an outage.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Ground, HarmKind, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.expectation import Measure
from reports.analysis.diagnosis.findings import Finding, NotChecked, RuledOut, overlaps
from reports.analysis.diagnosis.harms.harm import Harm
from reports.analysis.diagnosis.harms.outage import unserved
from reports.analysis.diagnosis.scan import (
    Floats,
    Indexes,
    median,
)
from reports.analysis.diagnosis.traffic import UNNAMED, Traffic
from telemetry.figures.outages import FEWEST_FAILURES

_FEWEST_HELD = 2  # or one, if the replica's /metrics fell silent too
_OVERDUE_DEVIATIONS = 3
_OVERDUE_FOR_A_WHOLE_REPLY = 6  # with no token times, a reply from a slow replica looks like silence until it ends
_UNSIZED_PERCENT = 75  # a request that never ended has no size, so it is taken for a large one
_LARGEST_PERCENT = 98  # and it is not overdue while the largest would still be at work
_SLACK_IN_PATIENCE = 2
_FEWEST_BARELY_OVERDUE, _FAR_OVERDUE = 3, 2
_ALIKE_SHARE = 0.9
_STREAMED_SHARE = 0.9
_MOST_GAPS_TRIED = 2000


class Stall(Struct):
    held: int
    served_elsewhere: int
    failed_scrapes: int


class _Gap(NamedTuple):
    replica: int
    start_s: float
    end_s: float
    held: Indexes


def find_stalls(context: CheckContext, outages: Sequence[Harm]) -> list[Harm]:
    traffic, found = context.traffic, list[Harm]()
    gaps = list(_gaps(context)) if Measure.REPLY in context.expectations else []
    for gap in sorted(gaps, key=lambda gap: gap.start_s):
        middle_s = (gap.start_s + gap.end_s) / 2
        if overlaps(middle_s, middle_s, [*outages, *(harm for harm in found if harm.kind is HarmKind.OUTAGE)]):
            continue
        quarter_s = (gap.end_s - gap.start_s) / 4
        around = traffic.sent_in(gap.start_s - quarter_s, gap.end_s)
        is_served = traffic.is_ok[around] & (np.abs(traffic.end_s[around] - middle_s) < 1.5 * quarter_s)
        together = [other for other in gaps if overlaps(middle_s, middle_s, [other])]
        if not is_served.any() and len(together) >= len(traffic.replicas):
            if (held := sum(len(other.held) for other in together)) >= FEWEST_FAILURES:
                found.append(unserved(context, gap.start_s, gap.end_s, held, 0, gap.end_s < traffic.end_s.max()))
        elif gap.replica != UNNAMED and len(traffic.replicas) > 1:
            harm = stalled(context, traffic.replicas[gap.replica], gap.start_s, gap.end_s, gap.held)
            if harm.finding and isinstance(facts := harm.finding.facts, Stall):
                found += [harm] * (facts.held >= _FEWEST_HELD or facts.failed_scrapes > 1)
    return found


def without_stall(context: CheckContext) -> RuledOut | NotChecked:
    if (len(context.replicas) > 1 and context.readings.has_counters) or (
        len(context.traffic.replicas) > 1 and context.expectations
    ):
        return RuledOut(FindingCode.STALL, Ground.NO_SILENT_REPLICA)
    return NotChecked(FindingCode.STALL, Need.REPLICAS_NAMED)


def stalled(context: CheckContext, replica: str, start_s: float, end_s: float, held: Indexes) -> Harm:
    traffic, failures = context.traffic, context.failures
    sent, failed = traffic.sent_in(start_s, end_s), failures.sent_in(start_s, end_s)
    is_elsewhere = np.array([name != replica for name in traffic.replicas] + [False])[traffic.replica[sent]]
    scrapes = (
        f"SELECT count(*) FROM {context.during(start_s, end_s).table('samples')} WHERE replica = ? AND NOT healthy"
    )
    facts = Stall(
        held=len(held) * traffic.stride,
        served_elsewhere=int((traffic.is_ok[sent] & is_elsewhere).sum()) * traffic.stride,
        failed_scrapes=context.db.value(scrapes, replica) if context.replicas else 0,
    )
    query = (
        "SELECT sent_at, backend, outcome, ttft_ms, max_gap_ms, "
        f"latency_ms {context.where('requests', start_s, end_s)} ORDER BY sent_at"
    )
    if not len(held):
        query = gauges_query(context, start_s, end_s)
    return Harm(
        kind=HarmKind.STALL,
        start_s=start_s,
        end_s=end_s,
        evident_s=start_s,
        replica=replica,
        failed=failed[failures.is_silent[failed]],
        delayed=held[~traffic.is_failed[held]],
        finding=Finding(
            code=FindingCode.STALL, start_s=start_s, end_s=end_s, subject=replica, facts=facts, query=query
        ),
    )


def gauges_query(context: CheckContext, start_s: float, end_s: float) -> str:
    columns = "ts, replica, running, output_tokens_total"
    return f"SELECT {columns} {context.where('samples', start_s, end_s)} ORDER BY replica, ts"


def _patience_s(context: CheckContext, measure: Measure, least_times: float) -> Floats:
    """How long each request may take by that measure before it is overdue. NaN where that is not known."""
    traffic = context.traffic
    if not (expectation := context.expectations.get(measure)):
        return np.full(len(traffic), math.nan)
    times = max(least_times, math.exp(_OVERDUE_DEVIATIONS * expectation.usual.deviation))
    expected_s = expectation.expected_ms(expectation.usual, np.arange(len(traffic))) / 1000
    large_s, largest_s = np.nanpercentile(expected_s, [_UNSIZED_PERCENT, _LARGEST_PERCENT])
    return np.where(traffic.is_ok, times * expected_s, max(times * large_s, largest_s))


def _gaps(context: CheckContext) -> Iterator[_Gap]:
    traffic, least_s = context.traffic, context.limits.stall_s
    for_reply_s = _patience_s(context, Measure.REPLY, _OVERDUE_FOR_A_WHOLE_REPLY)
    for_first_s = _patience_s(context, Measure.FIRST_TOKEN, context.limits.slow_factor)
    # A proxy sees no tokens, so the headers of a logged stream say nothing of how it went on.
    patience_s = np.where(np.isnan(traffic.ttft_ms + for_first_s), for_reply_s, for_first_s)
    if np.isfinite(traffic.ttft_ms[traffic.is_ok]).sum() > _STREAMED_SHARE * traffic.is_ok.sum():
        # Where replies are streams, one that never began was waiting for its first token too.
        is_unbegun = traffic.is_silent & np.isnan(traffic.ttft_ms)
        patience_s[is_unbegun] = np.fmin(for_reply_s, np.maximum(for_first_s, least_s))[is_unbegun]
    first_s = traffic.sent_s + traffic.ttft_ms / 1000
    is_flowing = traffic.max_gap_ms < least_s * 1000
    is_flowing |= np.isnan(traffic.max_gap_ms) & (traffic.end_s - first_s < np.fmax(least_s, for_reply_s))
    is_held = (traffic.is_ok | traffic.is_silent) & (traffic.end_s - traffic.sent_s > np.minimum(least_s, patience_s))
    for replica in np.unique(traffic.replica[is_held]):
        if replica == UNNAMED and traffic.replicas:
            continue
        is_own = (traffic.replica == replica) | (traffic.replica == UNNAMED) & (len(traffic.replicas) == 1)
        served, began = is_own & traffic.is_ok, is_own & ~np.isnan(first_s)
        from_s = np.concatenate(
            ([-math.inf], np.where(is_flowing, first_s, traffic.end_s)[served], first_s[began], [math.inf])
        )
        to_s = np.concatenate(([-math.inf], traffic.end_s[served], first_s[began], [math.inf]))
        order = np.argsort(from_s, kind="stable")
        starts, ends = np.maximum.accumulate(to_s[order])[:-1], from_s[order][1:]
        is_long = ends - starts >= least_s
        starts, ends, rows = starts[is_long], ends[is_long], np.flatnonzero(is_own & is_held)
        # The gaps that each of those requests was open in, as far as its first and last moments show.
        tried = np.searchsorted(
            ends, np.concatenate((traffic.sent_s[rows], traffic.end_s[rows] - 1e-3, np.nan_to_num(first_s[rows]) + 1))
        )
        is_overdue = np.tile(traffic.end_s[rows] - traffic.sent_s[rows] > patience_s[rows], 3)
        places = np.unique(tried[is_overdue & (tried < len(ends))])
        # A request that got no reply does not name its replica, so it may have been held here too.
        suspects = np.flatnonzero(is_held & (is_own | (traffic.replica == UNNAMED) & traffic.is_silent))
        for place in places[np.argsort(starts[places] - ends[places])][:_MOST_GAPS_TRIED]:
            held = suspects[(traffic.sent_s[suspects] < ends[place]) & (traffic.end_s[suspects] > starts[place])]
            if len(held) and (gap := _gap(context, int(replica), starts[place], ends[place], held, patience_s[held])):
                yield gap


def _gap(
    context: CheckContext, replica: int, from_s: float, to_s: float, held: Indexes, patience_s: Floats
) -> _Gap | None:
    traffic = context.traffic
    # A request that was overdue and had no output while others were served was lost, and shows no stall.
    is_lost = traffic.is_failed[held] & np.isnan(traffic.first_ms[held]) & (traffic.sent_s[held] + patience_s < from_s)
    if is_lost.all():
        return None
    held, patience_s = held[~is_lost], patience_s[~is_lost]
    since_s, until_s = np.maximum(traffic.sent_s[held], from_s), np.minimum(traffic.end_s[held], to_s)
    start_s, end_s = float(since_s.min()), float(until_s.max())
    # Any request that was there from the start may have been at work all along, as on a very long prompt.
    is_early = since_s <= start_s + 1
    is_overdue = until_s - since_s > patience_s
    if (
        end_s - start_s < context.limits.stall_s
        or not is_overdue.any()
        or (patience_s[is_early] > _SLACK_IN_PATIENCE * (end_s - start_s)).any()
    ):
        return None
    # Two slow replies may be just two large ones, unless they were far overdue.
    if is_overdue.sum() < _FEWEST_BARELY_OVERDUE and not (until_s - since_s > _FAR_OVERDUE * patience_s).any():
        return None
    if _took_alike(traffic, held[is_overdue], end_s - start_s):
        return None
    # Requests far apart show only that each of them hung.
    if (until_s - since_s).sum() < (end_s - start_s) / 2:
        return None
    return _Gap(replica, start_s, end_s, held[is_overdue])


def _took_alike(traffic: Traffic, held: Indexes, gap_s: float) -> bool:
    """After a pause, those that came last have waited least. If they took as long, the replies were only slow."""
    if len(held) < FEWEST_FAILURES or traffic.is_failed[held].any() or np.ptp(traffic.sent_s[held]) < gap_s / 2:
        return False
    earliest, _, latest = (median(traffic.latency_ms[part]) for part in np.array_split(held, 3))
    return latest > _ALIKE_SHARE * earliest
