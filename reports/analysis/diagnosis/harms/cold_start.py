"""The requests that found the server longest idle waited far longer than the rest, as for a model to be loaded.

The requests that found their replica idle are sorted by how long it had been so. The list is cut where slow requests
give way to normal ones. Those before the cut are cold starts, if so many slow ones would not come first by chance.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct

from perfmodel.observed_fit import JITTER_S
from reports.analysis.diagnosis.codes import FindingCode, HarmKind
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import Finding, overlaps
from reports.analysis.diagnosis.harms.harm import Harm
from reports.analysis.diagnosis.lanes import Excess, LaneModel, Measure
from reports.analysis.diagnosis.usual import of_neighbours
from telemetry.scan import Floats, Indexes, deviation, median, threshold_for
from telemetry.service.requests import UNNAMED

_FEWEST_WARM = 2  # of the longest idle spells, that must be followed by no harm for it to be ruled out
_SURELY_WARM_SHARE = 0.2  # of the requests that found it idle: those after the shortest spells
_SLOW_ODDS = 3  # of a request that waits, against one that does not, after that much idleness


class ColdStart(Struct):
    starts: int
    wait_s: float  # that a start added, at the median
    least_idle_s: float | None  # before one. None if only the first request of all met one
    warm_idle_s: float  # the longest idleness after which none was needed


def cold_starts(context: CheckContext) -> Iterator[Harm]:
    for lane in context.lanes:
        if lane.traffic.stride == 1 and not lane.is_fpga:
            yield from _of_lane(context, lane)


def _idle_s(lane: LaneModel) -> Floats:
    """How long each request's replica had been idle. It is infinite for the first, and negative for a busy replica."""
    traffic, idle_s = lane.traffic, np.zeros(len(lane.traffic))
    # A request that got no answer often names no replica, so it may have been waiting at any of them.
    unplaced = np.flatnonzero((traffic.replica == UNNAMED) & traffic.is_silent)
    for own in lane.observed.by_replica:
        rows = np.union1d(own, unplaced)
        since_s = np.append(-math.inf, np.maximum.accumulate(traffic.end_s[rows])[:-1])
        idle_s[own] = traffic.sent_s[own] - since_s[np.searchsorted(rows, own)]
    return idle_s


def _waits(lane: LaneModel, surely_warm: Indexes) -> Excess:
    """Each wait for a first token, or else for the whole reply, over that of the surely warm requests near it.

    The model alone will not do: where most requests find the server cold, it takes a start for the usual.
    """
    first_s, alone_s = lane.observed.first_s - lane.observed.sent_s, lane.prefill_s + lane.decode_s
    waited_s = np.where(np.isnan(first_s), lane.traffic.latency_ms / 1000, first_s) + JITTER_S
    logs = np.log(waited_s / (np.where(np.isnan(first_s), alone_s, lane.prefill_s) + JITTER_S))
    warm_logs = np.where(np.isin(np.arange(len(logs)), surely_warm), logs, math.nan)
    return Excess(Measure.FIRST_TOKEN, waited_s, logs - of_neighbours(warm_logs, 0))


def _of_lane(context: CheckContext, lane: LaneModel) -> Iterator[Harm]:
    traffic, limits, idle_s = lane.traffic, context.limits, _idle_s(lane)
    waking = lane.rows[(idle_s[lane.rows] > 0) & (traffic.is_ok | traffic.is_silent)[lane.rows]]
    waking = waking[np.argsort(-idle_s[waking], kind="stable")]
    surely_warm = np.sort(waking[math.ceil((1 - _SURELY_WARM_SHARE) * len(waking)) :])
    waits = _waits(lane, surely_warm[traffic.is_ok[surely_warm]])
    has_waited = waits.added_s >= limits.outage_s
    is_slow = has_waited & (waits.logs >= max(math.log(limits.least_factor), 2 * deviation(waits.logs[surely_warm])))
    waking = waking[np.isfinite(idle_s[waking]) | is_slow[waking]]  # the server may have been busy before the first
    # A long reply may hide a start, so one that took only somewhat longer counts for neither side.
    count = int(np.argmax(np.cumsum([0, *np.where(has_waited[waking], is_slow[waking], -_SLOW_ODDS)])))
    cold, warm = np.sort(waking[:count][has_waited[waking[:count]]]), waking[count:]
    # Only a request that was answered in the end shows a start, and not a hang.
    shown = int((traffic.is_ok & is_slow)[cold].sum()) - np.isinf(idle_s[cold]).sum() / 2
    chance = (is_slow[warm].sum() + 1) / (len(warm) + 1)
    if shown < 1 or idle_s[cold].min() < limits.sustained_s or -shown * math.log(chance) < threshold_for(1):
        return
    starts_s, ends_s = traffic.sent_s[cold], traffic.sent_s[cold] + waits.seen_s[cold]
    least_s, spells_s = float(idle_s[cold].min()), list(zip(starts_s.tolist(), ends_s.tolist(), strict=True))
    warm_s = float(idle_s[warm][np.isfinite(idle_s[warm])].max(initial=0))
    earlier = "OVER (ORDER BY sent_at ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW)"
    columns = f"sent_at, epoch(sent_at) - max(epoch(sent_at) + latency_ms / 1000) {earlier} AS idle_s, latency_ms"
    longest = "ORDER BY idle_s DESC NULLS FIRST LIMIT 50"
    query = f"SELECT {columns}, ttft_ms FROM requests WHERE {context.scope.where('requests')} {longest}"
    facts = ColdStart(len(cold), median(waits.added_s[cold]), least_s if least_s < math.inf else None, warm_s)
    finding = Finding(FindingCode.COLD_START, spells_s[0][0], spells_s[-1][1], facts, query, spells_s=spells_s)
    for row, (start_s, end_s) in zip(cold, spells_s, strict=True):
        rows = traffic.sent_in(start_s, end_s)
        held = lane.in_context(rows[has_waited[rows] & (traffic.replica[rows] == traffic.replica[row])])
        yield Harm(HarmKind.SLOW, lane.service, None, start_s, end_s, finding, delayed=held)


def may_be_a_cold_start(lane: LaneModel, harms: Sequence[Harm]) -> bool:
    """Whether a harm followed one of the lane's longest idle spells."""
    waking_s = lane.traffic.sent_s[np.argsort(-_idle_s(lane))[: len(lane.traffic.replicas) + _FEWEST_WARM]]
    return any(overlaps(at_s, at_s, harms, 1) for at_s in waking_s)
