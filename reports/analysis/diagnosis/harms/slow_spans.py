"""The spans in which a lane's requests took longer than expected, on all its replicas or on one.

Each of the lane's measures is scanned for excursions (see `telemetry.scan`), and some for bursts of outliers too.
A span is kept if it lasted, and if its delay was large enough for a person to notice. It is *proven* if the delay alone
is beyond chance. One that is not becomes a harm only if `slow` finds its cause.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import Spanning
from reports.analysis.diagnosis.lanes import MODEL_ERROR_FACTOR, Excess, LaneModel, Measure, grouped
from reports.analysis.diagnosis.thresholds import FEWEST_REQUESTS
from reports.analysis.diagnosis.usual import LOG_2
from telemetry.scan import Excursion, Indexes, Mask, bursts, excursions, median, threshold_for
from telemetry.spans import join_neighbours

_FEWEST_FOR_THIRDS = 60
_DOUBT_MARGIN = 3.5  # a delay that the model's error or a queue's bad luck could bring needs this much more evidence
_LEAST_SHARE_OF_REPLY = 0.1  # a delay that is a smaller part of the reply goes unnoticed
_ALWAYS_NOTICED_MS = 1000  # however long the reply
# These parts of a noticeable delay still count: if a cause is found for it, or if very many requests had it.
_NOTICED_SHARE_IF_EXPLAINED = 0.2
_NOTICED_SHARE_IF_MANY = 0.5
_LEAST_SHARE_OF_DELAY = 0.5  # of the delay by the model, that the replies must really have had
_OUTLIER_DEVIATIONS = 4
_SERVERS_OUTLIER_DEVIATIONS = 3  # fewer are enough where the load does not explain the delay
_STRAY_SHARE = 0.01  # of a lane's requests. More strays than that are a doubt
_USUAL_OUTLIER_SHARES = (0.005, 0.05)  # the least and the most that are taken as usual


@dataclass
class SlowSpan:
    start_s: float
    end_s: float
    last_sent_s: float
    rows: Indexes
    excess: Excess
    is_proven: bool = False  # without a look at what changed with it
    is_patchy: bool = False

    @classmethod
    def of(cls, lane: LaneModel, rows: Indexes, excess: Excess) -> "SlowSpan":
        start_s, last_sent_s = lane.traffic.sent_s[rows[[0, -1]]].tolist()
        end_s = max(last_sent_s, median(lane.traffic.end_s[rows[-FEWEST_REQUESTS:]]))
        return cls(start_s, end_s, last_sent_s, rows, excess)

    def has_lasted(self, context: CheckContext) -> bool:
        return len(self.rows) >= FEWEST_REQUESTS and self.end_s - self.start_s >= context.limits.sustained_s

    @property
    def factor(self) -> float:
        """A creep is mild for most of its length, so a long span is judged by its worst third."""
        return max(map(self.excess.factor, np.array_split(self.rows, 3 if len(self.rows) >= _FEWEST_FOR_THIRDS else 1)))


def slow_spans(context: CheckContext, lane: LaneModel) -> Iterator[SlowSpan]:
    for excess in (*lane.felt, lane.speed, lane.against_peers, lane.lateness):
        rows = excess.known(lane.rows)
        for part in _whole_and_replicas(lane, rows):
            yield from _climbs(context, lane, excess, part, context.threshold(len(rows)))
    yield from _patches(context, lane, lane.speed, lane.reply)
    yield from _patches(context, lane, lane.lateness, lane.first_token)


def could_find_slow(context: CheckContext) -> bool:
    """Whether a doubling that lasted for half of the requests would have been found."""
    counts = ((one, len(one.known(lane.rows))) for lane in context.lanes for one in (lane.reply, lane.speed))
    return any(
        n / 2 * LOG_2**2 / (2 * one.deviation**2 * one.variance_inflation) >= threshold_for(n) for one, n in counts
    )


def _climbs(context: CheckContext, lane: LaneModel, excess: Excess, rows: Indexes, least: float) -> Iterator[SlowSpan]:
    limits, scores, sent_s = context.limits, excess.scores(rows), lane.traffic.sent_s[rows]

    def belong(earlier: Excursion, later: Excursion) -> bool:
        """A fast server's queue may empty and fill again many times in one spell."""
        is_brief = sent_s[later.stop - 1] - sent_s[later.first] < limits.sustained_s
        return bool(is_brief and later.first - earlier.stop <= later.stop - later.first)

    found = excursions(scores, least * math.sqrt(excess.variance_inflation))
    for excursion in join_neighbours(found, belong, lambda earlier, later: Excursion(earlier.first, later.stop)):
        span = SlowSpan.of(lane, rows[slice(*excursion)], excess)
        were_the_others_fast = excess is lane.against_peers and lane.speed.factor(span.rows) < limits.least_factor
        if span.has_lasted(context) and span.factor >= limits.least_factor and not were_the_others_fast:
            felt = _felt_share(context, lane, span)
            evidence = float(scores[slice(*excursion)].sum()) / excess.variance_inflation / least
            adds_up = felt >= _NOTICED_SHARE_IF_MANY and felt * evidence >= _DOUBT_MARGIN
            is_felt = ((felt >= 1 or adds_up) and _reached_users(lane, span)) or excess.measure is Measure.COMPUTE
            span.is_proven = is_felt and _is_proven(context, lane, span, evidence)
            may_be_noise = lane.traffic.stride > 1 or lane.reply.factor(span.rows) < limits.least_factor
            is_hidden = excess not in lane.felt and not span.is_proven and may_be_noise
            if felt >= _NOTICED_SHARE_IF_EXPLAINED and not is_hidden:
                yield span


def _reached_users(lane: LaneModel, span: SlowSpan) -> bool:
    """Where the model makes too much of load, quiet spells look slow by it, though their replies took no longer."""
    by_model_s, had_s = (median(excess.added_s[span.rows]) for excess in (span.excess, lane.reply))
    return span.excess is not lane.speed or not had_s < _LEAST_SHARE_OF_DELAY * by_model_s


def _is_proven(context: CheckContext, lane: LaneModel, span: SlowSpan, evidence: float) -> bool:
    """`evidence` is its score for a doubling, over the threshold."""
    factor, far = span.excess.factor(span.rows), context.limits.slow_factor
    evidence *= max(1, math.log(factor) / LOG_2)
    if span.excess in lane.felt:  # longer prompts are no fault of the server's
        return span.excess is lane.reply and factor >= far and evidence >= _DOUBT_MARGIN
    # A sample shows only roughly what load each request met.
    if lane.is_sized(span.excess.measure, span.rows) and lane.traffic.stride == 1:
        far = MODEL_ERROR_FACTOR
    elif span.excess is lane.lateness:  # larger requests would look the same, and most of all in their first tokens
        far **= 2
    return evidence >= (1 if factor >= far else _DOUBT_MARGIN)


def _patches(context: CheckContext, lane: LaneModel, excess: Excess, felt: Excess) -> Iterator[SlowSpan]:
    """A minority of very slow requests, as from one of several replicas that are not named."""
    far, rows = context.limits.slow_factor, felt.known(excess.known(lane.rows))
    threshold = context.threshold(len(rows)) * math.sqrt(excess.variance_inflation)
    for outliers in _bursts(_is_outlier(context, excess) & (felt.logs > math.log(far)), rows, threshold):
        span = SlowSpan.of(lane, outliers, felt)
        if span.has_lasted(context) and _felt_share(context, lane, span) >= 1:
            span.is_proven = span.is_patchy = True
            yield span


def strays(context: CheckContext, lane: LaneModel, harms: Sequence[Spanning]) -> Iterator[SlowSpan]:
    """Far slower requests outside any harm, close together or many. They make no span, and no quiet day either."""
    limits, excess, is_left = context.limits, lane.reply, np.ones(len(lane.traffic), bool)
    for harm in harms:
        is_left[lane.traffic.open_in(harm.start_s, harm.end_s)] = False
    rows = excess.known(lane.rows[is_left[lane.rows]])
    by_the_server = np.minimum(excess.deviations, np.fmax(lane.speed.deviations, lane.lateness.deviations))
    is_far = _is_outlier(context, excess) | (by_the_server > _SERVERS_OUTLIER_DEVIATIONS)
    is_far &= 1000 * excess.added_s >= _ALWAYS_NOTICED_MS
    for part in _whole_and_replicas(lane, rows):
        # Half of the evidence for a harm is enough for a doubt.
        yield from (SlowSpan.of(lane, some, excess) for some in _bursts(is_far, part, threshold_for(len(part)) / 2))
    is_farther = (excess.logs[rows] > 2 * math.log(limits.slow_factor)) & (excess.added_s[rows] >= limits.sustained_s)
    if is_farther.sum() > _STRAY_SHARE * len(lane.rows):
        yield SlowSpan.of(lane, rows[is_farther], excess)


def _is_outlier(context: CheckContext, excess: Excess) -> Mask:
    return (excess.logs > math.log(context.limits.slow_factor)) & (excess.deviations > _OUTLIER_DEVIATIONS)


def _whole_and_replicas(lane: LaneModel, rows: Indexes) -> list[Indexes]:
    parts = grouped(lane.traffic.replica, rows)
    return [rows, *parts] if len(parts) > 1 else parts


def _bursts(is_outlier: Mask, rows: Indexes, threshold: float) -> Iterator[Indexes]:
    """The outliers of each stretch of those rows that has more of them than usual."""
    if (hits := is_outlier[rows]).any():
        usual_share = float(np.clip(hits.mean(), *_USUAL_OUTLIER_SHARES))
        for first, stop in bursts(hits.astype(float), np.ones(len(rows)), usual_share, threshold):
            yield rows[first:stop][hits[first:stop]]


def _felt_share(context: CheckContext, lane: LaneModel, span: SlowSpan) -> float:
    """The delay that users had, over the least that they would notice."""
    added_ms, latency_ms = 1000 * median(span.excess.added_s[span.rows]), median(lane.traffic.latency_ms[span.rows])
    return added_ms / max(context.limits.noticed_ms, min(_LEAST_SHARE_OF_REPLY * latency_ms, _ALWAYS_NOTICED_MS))
