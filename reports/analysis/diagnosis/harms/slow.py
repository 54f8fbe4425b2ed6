"""Requests are served, but slowly.

Every measure of time is scanned against both of its expectations, overall and on each replica, and the climbs that
overlap are joined. A busy server is slow now and then by luck, so a joined span is a harm only if one of these holds:

- it was slower than usual at equal load, beyond chance;
- it was `slow_factor` times slower than usual, beyond chance;
- the work offered rose beyond chance, so that the load which explains the delay was no luck.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from reports.analysis.diagnosis.codes import HarmKind
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.contrast import Calm
from reports.analysis.diagnosis.expectation import DOUBLE, Excess, Expectation, Measure
from reports.analysis.diagnosis.findings import Spanning
from reports.analysis.diagnosis.harms.harm import Harm, SlowHarm, Slowness
from reports.analysis.diagnosis.scan import (
    Indexes,
    bursts,
    climbs,
    median,
    threshold_for,
)
from reports.analysis.diagnosis.traffic import UNNAMED, Traffic
from telemetry.spans import join_neighbours

FEWEST_SLOW = 5
_FEWEST_ON_A_REPLICA, _FEWEST_FOR_THIRDS = 3, 60
_APART_S, _APART_SHARE = 5, 0.25
_LEAST_SHARE_OF_REPLY, _ALWAYS_NOTICED_MS = 0.1, 1000  # for a first token's delay
_NOTICED_SHARE_IF_EXPLAINED = 0.2  # a smaller delay counts where the server's own time or the load accounts for it
_OUTLIER_LOG, _OUTLIER_DEVIATIONS, _LEAST_OUTLIER_SHARE, _MOST_OUTLIER_SHARE = math.log(4), 4, 0.005, 0.05
_NORMAL_SHARE_OF_EXCESS = 0.4


@dataclass
class _Span:
    start_s: float
    end_s: float
    last_sent_s: float
    rows: Indexes
    slowness: Slowness
    is_proven: bool  # without a look at the work offered
    is_patchy: bool = False


@dataclass
class SlowSearch:
    harms: list[SlowHarm]
    calm: Calm
    unjudged: list[tuple[float, float]]  # one client was slow, with no other to compare it with


def find_slow(context: CheckContext, other_harms: Sequence[Harm]) -> SlowSearch:
    traffic, spans, unjudged = context.traffic, [], []
    for expectation in context.expectations.values():
        for span in (*_climbs(context, expectation), *_patches(context, expectation)):
            others = _other_clients(traffic, expectation, span)
            if others is None or (
                len(others) >= _FEWEST_ON_A_REPLICA and median(expectation.usual.logs[others]) > DOUBLE / 2
            ):
                spans.append(span)
            elif len(others) < _FEWEST_ON_A_REPLICA and span.is_proven:
                unjudged.append((span.start_s, span.end_s))
    groups = join_neighbours([[span] for span in sorted(spans, key=lambda span: span.start_s)], _are_near, list.__add__)
    suspect: list[Spanning] = [*other_harms, *spans]
    calm = Calm(traffic, [(span.start_s, span.end_s) for span in suspect])
    return SlowSearch([_harm(context, group) for group in groups if _is_harm(traffic, calm, group)], calm, unjudged)


def could_find_slow(context: CheckContext) -> bool:
    """Whether a doubling that lasted for half of the requests would have been found."""
    for expectation in context.expectations.values():
        for excess in (expectation.usual, expectation.at_equal_load):
            count = int((~np.isnan(excess.logs)).sum())
            if count / 2 * DOUBLE**2 / (2 * excess.deviation**2 * excess.clumping) >= threshold_for(count):
                return expectation.measure is not Measure.ANY_FIRST_TOKEN
    return False


def _climbs(context: CheckContext, expectation: Expectation) -> Iterator[_Span]:
    traffic, limits, measure = context.traffic, context.limits, expectation.measure
    # Longer prompts are no fault of the server's, so that measure never proves a harm by itself.
    can_prove = measure is not Measure.ANY_FIRST_TOKEN
    for excess in (expectation.usual, expectation.at_equal_load)[: 1 + can_prove]:
        rows, is_usual = excess.known(np.arange(len(traffic))), excess is expectation.usual
        lanes = [rows[traffic.replica[rows] == replica] for replica in range(len(traffic.replicas))]
        threshold = threshold_for(len(rows))
        for lane in [rows, *lanes * (len(lanes) > 1)]:
            scores = excess.scores(lane)
            for climb in climbs(scores, threshold * (math.sqrt(excess.clumping) if is_usual else excess.clumping)):
                own = lane[slice(*climb)]
                if len(own) < FEWEST_SLOW or _worst_factor(excess, own) < limits.least_factor:
                    continue
                factor, felt = excess.factor(own), _felt_share(context, expectation, excess, own)
                is_beyond_chance = scores[slice(*climb)].sum() >= threshold * excess.clumping
                is_proven = can_prove and is_beyond_chance and (not is_usual or factor >= limits.slow_factor)
                span = _span(
                    traffic, own, Slowness(measure, factor), is_proven and (felt >= 1 or measure is Measure.COMPUTE)
                )
                if felt >= _NOTICED_SHARE_IF_EXPLAINED and span.end_s - span.start_s >= limits.sustained_s:
                    yield span


def _patches(context: CheckContext, expectation: Expectation) -> Iterator[_Span]:
    """A minority of very slow requests, as from one of several replicas that are not named."""
    if expectation.measure is not Measure.REPLY:
        return
    excess = expectation.at_equal_load
    rows = excess.known(np.arange(len(context.traffic)))
    is_outlier = excess.logs[rows] > max(_OUTLIER_LOG, _OUTLIER_DEVIATIONS * excess.deviation)
    usual_share = float(np.clip(is_outlier.mean(), _LEAST_OUTLIER_SHARE, _MOST_OUTLIER_SHARE))
    threshold = threshold_for(len(rows)) * math.sqrt(excess.clumping)
    for burst in bursts(is_outlier.astype(float), np.ones(len(rows)), usual_share, threshold):
        own = rows[slice(*burst)][is_outlier[slice(*burst)]]
        span = _span(context.traffic, own, Slowness(Measure.REPLY, expectation.usual.factor(own)), is_proven=True)
        is_lasting = span.end_s - span.start_s >= context.limits.sustained_s
        if len(own) >= FEWEST_SLOW and is_lasting and _felt_share(context, expectation, excess, own) >= 1:
            yield replace(span, is_patchy=True)


def _span(traffic: Traffic, rows: Indexes, slowness: Slowness, is_proven: bool) -> _Span:
    start_s, last_sent_s = traffic.sent_s[rows[[0, -1]]].tolist()
    return _Span(
        start_s, max(last_sent_s, median(traffic.end_s[rows[-FEWEST_SLOW:]])), last_sent_s, rows, slowness, is_proven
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
    if expectation.measure in (Measure.FIRST_TOKEN, Measure.ANY_FIRST_TOKEN):
        noticed_ms = max(noticed_ms, min(_LEAST_SHARE_OF_REPLY * latency_ms, _ALWAYS_NOTICED_MS))
    return added_ms / noticed_ms if added_ms >= _LEAST_SHARE_OF_REPLY * min(latency_ms, _ALWAYS_NOTICED_MS) else 0


def _other_clients(traffic: Traffic, expectation: Expectation, span: _Span) -> Indexes | None:
    """Where sizes are unknown, one client's slow requests may just be large. Only the others' can then tell."""
    if expectation.is_sized or not traffic.clients:
        return None
    clients, counts = np.unique(traffic.client[span.rows], return_counts=True)
    top = clients[counts.argmax()]
    meanwhile = expectation.usual.known(traffic.sent_in(span.start_s, span.last_sent_s))
    elsewhere = (traffic.client == top).sum() - (traffic.client[meanwhile] == top).sum()
    if top == UNNAMED or 2 * counts.max() < len(span.rows) or 2 * elsewhere >= len(traffic) - len(meanwhile):
        return None
    return np.compress(traffic.client[meanwhile] != top, meanwhile)


def _bounds(group: Sequence[_Span]) -> tuple[float, float, float]:
    return group[0].start_s, max(span.last_sent_s for span in group), max(span.end_s for span in group)


def _are_near(earlier: list[_Span], later: list[_Span]) -> bool:
    (start_s, _, end_s), (next_s, _, next_end_s) = _bounds(earlier), _bounds(later)
    return next_s - end_s <= max(_APART_S, _APART_SHARE * (end_s - start_s + next_end_s - next_s))


def _is_harm(traffic: Traffic, calm: Calm, group: list[_Span]) -> bool:
    if any(span.is_proven for span in group):
        return True
    start_s, last_sent_s, _ = _bounds(group)
    work = calm.contrast(start_s, last_sent_s).work
    spans_like_it = (traffic.sent_s[-1] - traffic.sent_s[0]) / max(last_sent_s - start_s, 1)
    return work is not None and work.score >= threshold_for(spans_like_it)


def _harm(context: CheckContext, group: list[_Span]) -> SlowHarm:
    traffic, (start_s, last_sent_s, end_s) = context.traffic, _bounds(group)
    rows = traffic.sent_in(start_s, last_sent_s)
    rows = rows[traffic.is_ok[rows]]
    replica, normal = _slow_replica(context, rows)
    if replica is not None:
        rows = rows[traffic.replica[rows] == replica]
    is_patchy = replica is None and all(span.is_patchy for span in group)
    if is_patchy:
        rows = np.unique(np.concatenate([span.rows for span in group]))
    measures = [Measure.REPLY, *(span.slowness.measure for span in group)]
    felt = [Slowness(m, context.expectations[m].usual.factor(rows)) for m in measures if m in context.expectations]
    felt = [slowness for slowness in felt if slowness.factor >= math.exp(DOUBLE / 2)] or [
        span.slowness for span in group
    ]
    slowness = felt[0] if felt[0].measure is Measure.REPLY else max(felt, key=lambda slowness: slowness.factor)
    expectation = context.expectations[slowness.measure]
    is_delayed = np.fmax(expectation.usual.logs[rows], expectation.at_equal_load.logs[rows]) > DOUBLE / 2
    delayed = rows[is_delayed] if is_delayed.any() else rows
    return SlowHarm(
        kind=HarmKind.SLOW,
        start_s=start_s,
        end_s=end_s,
        last_sent_s=last_sent_s,
        evident_s=float(np.sort(traffic.end_s[delayed])[:FEWEST_SLOW][-1]),
        replica=None if replica is None else traffic.replicas[replica],
        rows=rows,
        delayed=delayed,
        slowness=slowness,
        normal_replicas=[traffic.replicas[place] for place in normal],
        is_patchy=is_patchy,
    )


def _slow_replica(context: CheckContext, rows: Indexes) -> tuple[int | None, list[int]]:
    """The one replica that was slow, if the others were seen not to be; and those others."""
    traffic = context.traffic
    for measure in (Measure.PACE, Measure.REPLY):
        if expectation := context.expectations.get(measure):
            known = expectation.at_equal_load.known(rows)
            logs = {
                int(replica): median(expectation.at_equal_load.logs[own])
                for replica in np.unique(traffic.replica[known])
                if replica != UNNAMED and len(own := known[traffic.replica[known] == replica]) >= _FEWEST_ON_A_REPLICA
            }
            if len(logs) > 1 and (worst := max(logs.values())) > DOUBLE / 2:
                normal = [
                    replica for replica, log in logs.items() if log < _NORMAL_SHARE_OF_EXCESS * worst and log < DOUBLE
                ]
                return (max(logs, key=logs.__getitem__), normal) if len(normal) == len(logs) - 1 else (None, [])
    return None, []
