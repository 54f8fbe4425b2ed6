"""The spans in which requests took longer than expected, by one measure of time.

The measure is scanned against each of its expectations, overall and on each replica. A span is kept if it lasted, and
if its delay was large enough for a person to notice.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.expectation import ANY_PROMPT, DOUBLE, FIRST_TOKENS, Excess, Expectation, Measure
from reports.analysis.diagnosis.harms.harm import Slowness
from reports.analysis.diagnosis.traffic import Traffic
from telemetry.scan import Climb, Indexes, bursts, climbs, median, threshold_for
from telemetry.service.requests import UNNAMED
from telemetry.spans import join_neighbours

FEWEST_SLOW = 5
_FEWEST_FOR_THIRDS = 60
NEARLY_DOUBLE, _SLOWER = 1.9, 1.35
# A model of a real server errs by nearly a doubling, and by more if it lacks a size. Such delays need more evidence.
_MODEL_ERROR_MARGIN = 3.5
_LUCK_MARGIN = 2  # for a delay that the load explains: a queue's bad luck has a long tail
_LEAST_SHARE_OF_REPLY, _ALWAYS_NOTICED_MS = 0.1, 1000  # for a first token's delay
_NOTICED_SHARE_IF_EXPLAINED = 0.2  # a smaller delay counts where the server's own time or the load accounts for it
_NOTICED_SHARE_IF_MANY = 0.5  # and where very many requests have it
_OUTLIER_LOG, _OUTLIER_DEVIATIONS, _LEAST_OUTLIER_SHARE, _MOST_OUTLIER_SHARE = math.log(4), 4, 0.005, 0.05


@dataclass
class SlowSpan:
    start_s: float
    end_s: float
    last_sent_s: float
    rows: Indexes
    service: int
    slowness: Slowness
    is_proven: bool = False  # without a look at the work offered
    is_patchy: bool = False
    evidence: float = 0  # that the server was slower in itself, over the threshold


def slow_spans(context: CheckContext, expectation: Expectation) -> Iterator[SlowSpan]:
    yield from _climbs(context, expectation, expectation.usual)
    if expectation.measure not in ANY_PROMPT:
        yield from _climbs(context, expectation, expectation.at_equal_load)
    if expectation.against_peers:
        yield from _climbs(context, expectation, expectation.against_peers)
    if expectation.measure is Measure.REPLY:
        traffic = context.traffic
        known = expectation.at_equal_load.known(np.arange(len(traffic)))
        for service in np.unique(traffic.service[known]):
            yield from _patches(context, expectation, known[traffic.service[known] == service])


def could_find_slow(context: CheckContext) -> bool:
    """Whether a doubling that lasted for half of the requests would have been found."""
    for expectation in context.expectations.values():
        for excess in (expectation.usual, expectation.at_equal_load):
            count = int((~np.isnan(excess.logs)).sum())
            score = count / 2 * DOUBLE**2 / (2 * excess.deviation**2 * excess.clumping)
            if score >= threshold_for(count) and expectation.measure not in ANY_PROMPT:
                return True
    return False


def far_slower(context: CheckContext, measure: Measure) -> float:
    """A wait is short until the last slot is taken, so a little bad luck multiplies it."""
    return context.limits.slow_factor ** (2 if measure in FIRST_TOKENS else 1)


def last_of(rows: Indexes) -> Indexes:
    """The last tenth, which shows where a creep had got to."""
    return rows[-max(FEWEST_SLOW, len(rows) // 10) :]


def _climbs(context: CheckContext, expectation: Expectation, excess: Excess) -> Iterator[SlowSpan]:
    traffic, limits, measure = context.traffic, context.limits, expectation.measure
    rows = excess.known(np.arange(len(traffic)))
    threshold = context.threshold(len(rows))
    for lane in _lanes(traffic, rows, with_whole_services=excess is not expectation.against_peers):
        noise = excess.by_service.get(int(traffic.service[lane[0]]), excess)
        scores = noise.scores(lane)
        found = climbs(scores, threshold * math.sqrt(noise.clumping))
        for climb in _joined_if_brief(context, lane, found) if excess is expectation.usual else found:
            own = lane[slice(*climb)]
            if len(own) < FEWEST_SLOW or _worst_factor(excess, own) < limits.least_factor:
                continue
            span, felt = _span(traffic, own, measure, excess), _felt_share(context, expectation, excess, own)
            if felt >= _NOTICED_SHARE_IF_EXPLAINED and span.end_s - span.start_s >= limits.sustained_s:
                evidence = float(scores[slice(*climb)].sum()) / noise.clumping / threshold
                adds_up = felt >= _NOTICED_SHARE_IF_MANY and felt * evidence >= _MODEL_ERROR_MARGIN
                is_felt = felt >= 1 or adds_up or measure is Measure.COMPUTE
                span.is_proven = is_felt and _is_proven(context, expectation, excess, span, evidence)
                span.evidence = evidence if span.is_proven and excess is not expectation.usual else 0
                yield span


def _lanes(traffic: Traffic, rows: Indexes, with_whole_services: bool) -> Iterator[Indexes]:
    for service in np.unique(traffic.service[rows]):
        own = rows[traffic.service[rows] == service]
        if with_whole_services:
            yield own
        if len(replicas := np.setdiff1d(traffic.replica[own], UNNAMED)) > 1:
            yield from (own[traffic.replica[own] == replica] for replica in replicas)


def _joined_if_brief(context: CheckContext, lane: Indexes, found: list[Climb]) -> list[Climb]:
    """A fast server's queue may empty and fill again many times in one spell."""
    sent_s = context.traffic.sent_s[lane]

    def belong(earlier: Climb, later: Climb) -> bool:
        is_brief = sent_s[later.stop - 1] - sent_s[later.first] < context.limits.sustained_s
        return bool(is_brief and later.first - earlier.stop <= later.stop - later.first)

    return join_neighbours(found, belong, lambda earlier, later: Climb(earlier.first, later.stop))


def _is_proven(context: CheckContext, expected: Expectation, excess: Excess, span: SlowSpan, evidence: float) -> bool:
    """`evidence` is its score for a doubling, over the threshold. A larger delay is stronger evidence than that."""
    limits, factor = context.limits, span.slowness.factor
    evidence *= max(1, math.log(factor) / DOUBLE)
    if expected.measure in ANY_PROMPT:  # longer prompts are no fault of the server's
        return False
    if excess is expected.usual:
        if factor >= far_slower(context, expected.measure):
            return evidence >= _LUCK_MARGIN
        return evidence >= _MODEL_ERROR_MARGIN and _is_amplified(expected, span)
    if excess is expected.against_peers and expected.at_equal_load.factor(span.rows) < limits.least_factor:
        return False  # the others were fast
    is_clear = factor >= math.exp(DOUBLE)
    if not expected.is_sized(span.rows):  # a few very slow requests may be just a few large ones
        is_clear = factor >= far_slower(context, expected.measure) and len(span.rows) >= 2 * FEWEST_SLOW
    return evidence >= (1 if is_clear else _MODEL_ERROR_MARGIN)


def _is_amplified(expected: Expectation, span: SlowSpan) -> bool:
    """A server that is a little slower holds more requests, and the two together double the time."""
    rows = np.array_split(span.rows, 3)[-1] if len(span.rows) >= _FEWEST_FOR_THIRDS else span.rows
    is_judged = expected.is_sized(rows) and expected.measure not in FIRST_TOKENS and len(rows) >= _FEWEST_FOR_THIRDS / 3
    return is_judged and expected.usual.factor(rows) >= NEARLY_DOUBLE and expected.at_equal_load.factor(rows) >= _SLOWER


def _patches(context: CheckContext, expectation: Expectation, rows: Indexes) -> Iterator[SlowSpan]:
    """A minority of very slow requests, as from one of several replicas that are not named."""
    excess = expectation.at_equal_load
    excess = excess.by_service.get(int(context.traffic.service[rows[0]]), excess)
    is_outlier = excess.logs[rows] > max(_OUTLIER_LOG, _OUTLIER_DEVIATIONS * excess.deviation)
    usual_share = float(np.clip(is_outlier.mean(), _LEAST_OUTLIER_SHARE, _MOST_OUTLIER_SHARE))
    threshold = context.threshold(len(rows)) * math.sqrt(excess.clumping)
    for burst in bursts(is_outlier.astype(float), np.ones(len(rows)), usual_share, threshold):
        own = rows[slice(*burst)][is_outlier[slice(*burst)]]
        span = _span(context.traffic, own, Measure.REPLY, expectation.usual)
        is_lasting = span.end_s - span.start_s >= context.limits.sustained_s
        if len(own) >= FEWEST_SLOW and is_lasting and _felt_share(context, expectation, excess, own) >= 1:
            span.is_proven = span.is_patchy = True
            yield span


def _span(traffic: Traffic, rows: Indexes, measure: Measure, excess: Excess) -> SlowSpan:
    start_s, last_sent_s = traffic.sent_s[rows[[0, -1]]].tolist()
    end_s = max(last_sent_s, median(traffic.end_s[rows[-FEWEST_SLOW:]]))
    return SlowSpan(
        start_s, end_s, last_sent_s, rows, int(traffic.service[rows[0]]), Slowness(measure, excess.factor(rows))
    )


def _worst_factor(excess: Excess, rows: Indexes) -> float:
    """A creep is mild for most of its length, so a long span is judged by its worst third."""
    return max(map(excess.factor, np.array_split(rows, 3 if len(rows) >= _FEWEST_FOR_THIRDS else 1)))


def _felt_share(context: CheckContext, expectation: Expectation, excess: Excess, rows: Indexes) -> float:
    """The delay that users had, over the least that they would notice."""
    traffic, noticed_ms = context.traffic, context.limits.noticed_ms
    is_pace, latency_ms = expectation.measure is Measure.PACE, median(traffic.latency_ms[rows])
    took_ms = traffic.latency_ms[rows] - traffic.first_ms[rows] if is_pace else expectation.observed_ms[rows]
    added_ms = median(took_ms * (1 - np.exp(-excess.logs[rows])))
    if expectation.measure in FIRST_TOKENS:
        noticed_ms = max(noticed_ms, min(_LEAST_SHARE_OF_REPLY * latency_ms, _ALWAYS_NOTICED_MS))
    return added_ms / noticed_ms if added_ms >= _LEAST_SHARE_OF_REPLY * min(latency_ms, _ALWAYS_NOTICED_MS) else 0
