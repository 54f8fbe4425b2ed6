"""Requests are served, but slowly.

`slow_spans` finds the candidates, and those that overlap are joined. A busy server is slow now and then by luck, so a
joined span is a harm only if one of these holds:

- it was slower than usual at equal load, beyond chance;
- it was so much slower than usual that the reason does not matter;
- the work offered rose beyond chance, so that the load which explains the delay was no luck.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from reports.analysis.diagnosis.codes import HarmKind
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.contrast import Calm
from reports.analysis.diagnosis.expectation import DOUBLE, FIRST_TOKENS, Expectation, Measure
from reports.analysis.diagnosis.findings import Spanning
from reports.analysis.diagnosis.harms.harm import Harm, SlowHarm, Slowness
from reports.analysis.diagnosis.harms.slow_spans import (
    FEWEST_SLOW,
    NEARLY_DOUBLE,
    SlowSpan,
    far_slower,
    last_of,
    slow_spans,
)
from reports.analysis.diagnosis.traffic import Traffic
from telemetry.scan import Indexes, median
from telemetry.service.requests import UNNAMED
from telemetry.spans import join_neighbours

_FEWEST_TO_COMPARE = 3
_APART_S, _APART_SHARE = 5, 0.25
_NORMAL_SHARE_OF_EXCESS = 0.4
_DOMINANT_SHARE = 0.35
_FEWEST_PRECEDENTS = 2


@dataclass
class SlowSearch:
    harms: list[SlowHarm]
    calm: Calm
    one_client: list[SlowSpan]  # it was slow, with no other client to compare it with
    unproven: list[SlowSpan]  # slower than usual, but within what luck can do to this traffic


@dataclass
class _Group:
    spans: list[SlowSpan]
    start_s: float
    last_sent_s: float
    end_s: float

    @classmethod
    def of(cls, span: SlowSpan) -> "_Group":
        return cls([span], span.start_s, span.last_sent_s, span.end_s)

    @property
    def service(self) -> int:
        return self.spans[0].service

    @property
    def is_proven(self) -> bool:
        return any(span.is_proven for span in self.spans)

    def __add__(self, later: "_Group") -> "_Group":
        last_sent_s, end_s = max(self.last_sent_s, later.last_sent_s), max(self.end_s, later.end_s)
        return _Group(self.spans + later.spans, self.start_s, last_sent_s, end_s)


def find_slow(context: CheckContext, other_harms: Sequence[Harm]) -> SlowSearch:
    traffic, (spans, one_client) = context.traffic, _shared_spans(context)
    singles = [_Group.of(span) for span in sorted(spans, key=lambda span: (span.service, span.start_s))]
    groups = join_neighbours(
        singles, lambda a, b: a.service == b.service and b.start_s - a.end_s <= _APART_S, _Group.__add__
    )
    _doubt_what_recurs(context, groups)
    # The spans in doubt stay in the calm time that each of them is judged by: they show what luck can do.
    calm = _calm_without(traffic, [*other_harms, *(group for group in groups if group.is_proven)])
    harmful, unproven = [], []
    for group in groups:
        felt = [span for span in group.spans if _matters(context, span)]
        own = np.flatnonzero(traffic.service == group.service)
        if group.is_proven or (felt and calm.among(own).has_more_work(group.start_s, group.last_sent_s)):
            harmful.append(group)
        else:
            unproven += felt
    harmful = join_neighbours(harmful, _are_near, _Group.__add__)
    harms = [_harm(context, group) for group in harmful]
    return SlowSearch(harms, _calm_without(traffic, [*other_harms, *harms]), one_client, unproven)


def _doubt_what_recurs(context: CheckContext, groups: list[_Group]) -> None:
    """Where milder spells of queueing come again and again, a worse one is expected too, and proves nothing."""
    if sum(not group.is_proven for group in groups) >= _FEWEST_PRECEDENTS:
        for span in (span for group in groups for span in group.spans if not span.evidence and not span.is_patchy):
            span.is_proven &= span.slowness.factor >= 2 * far_slower(context, span.slowness.measure)


def _matters(context: CheckContext, span: SlowSpan) -> bool:
    """For a delay that the load explains. A first token that only doubles is hardly felt."""
    limits = context.limits
    least = limits.slow_factor if span.slowness.measure in FIRST_TOKENS else max(limits.least_factor, NEARLY_DOUBLE)
    return span.slowness.factor >= least


def _calm_without(traffic: Traffic, spans: Sequence[Spanning]) -> Calm:
    return Calm(traffic, [(span.start_s, span.end_s) for span in spans])


def _shared_spans(context: CheckContext) -> tuple[list[SlowSpan], list[SlowSpan]]:
    """The spans that were not just one client's, and those of which that cannot be told."""
    shared, one_client = [], []
    for expectation in context.expectations.values():
        for span in slow_spans(context, expectation):
            others = _other_clients(context.traffic, expectation, span)
            if others is not None and len(others) < _FEWEST_TO_COMPARE:
                one_client += [span] * span.is_proven
            elif others is None:
                shared.append(span)
            elif (factor := expectation.usual.factor(others)) > math.exp(DOUBLE / 2):
                shared.append(replace(span, slowness=Slowness(expectation.measure, min(factor, span.slowness.factor))))
    return shared, one_client


def _other_clients(traffic: Traffic, expectation: Expectation, span: SlowSpan) -> Indexes | None:
    """One client's slow requests may just be large, or be waiting for each other. Only the others' can then tell."""
    if (expectation.is_sized(span.rows) and span.is_proven) or not traffic.clients:
        return None
    clients, counts = np.unique(traffic.client[span.rows], return_counts=True)
    top = clients[counts.argmax()]
    if top == UNNAMED or counts.max() < _DOMINANT_SHARE * len(span.rows):
        return None
    meanwhile = expectation.usual.known(traffic.sent_in(span.start_s, span.last_sent_s))
    elsewhere = (traffic.client == top).sum() - (traffic.client[meanwhile] == top).sum()
    is_the_usual_client = 2 * elsewhere >= len(traffic) - len(meanwhile)
    return None if is_the_usual_client else np.compress(traffic.client[meanwhile] != top, meanwhile)


def _are_near(earlier: _Group, later: _Group) -> bool:
    lengths_s = earlier.end_s - earlier.start_s + later.end_s - later.start_s
    return earlier.service == later.service and later.start_s - earlier.end_s <= max(_APART_S, _APART_SHARE * lengths_s)


def _harm(context: CheckContext, group: _Group) -> SlowHarm:
    traffic = context.traffic
    replica, normal = _slow_replica(context, _served_in(traffic, group))
    # One replica's fault may lie within a longer, milder spell of the others'.
    clearest = max(group.spans, key=lambda span: span.evidence)
    if replica is None and clearest.evidence and _is_mild_but_for(context, group, clearest):
        replica, normal = _slow_replica(context, _served_in(traffic, core := _Group.of(clearest)))
        group = group if replica is None else core
    rows = _served_in(traffic, group)
    is_patchy = replica is None and all(span.is_patchy for span in group.spans)
    if is_patchy:
        rows = np.unique(np.concatenate([span.rows for span in group.spans]))
    elif replica is not None:
        rows = rows[traffic.replica[rows] == replica]
    rows = _from_the_leap(context, rows)
    rows = _from_the_onset(context, rows, _as_felt(context, group, rows).measure)
    slowness = _as_felt(context, group, rows)
    expectation = context.expectations[slowness.measure]
    is_delayed = np.fmax(expectation.usual.logs[rows], expectation.at_equal_load.logs[rows]) > DOUBLE / 2
    delayed = rows[is_delayed] if is_delayed.any() else rows
    is_plain = expectation.usual.logs[delayed] >= math.log(slowness.factor) / 2
    plain = delayed[is_plain] if is_plain.any() else delayed
    return SlowHarm(
        kind=HarmKind.SLOW,
        start_s=float(traffic.sent_s[rows[0]]),
        end_s=group.end_s,
        last_sent_s=group.last_sent_s,
        evident_s=float(np.sort(traffic.end_s[plain])[:FEWEST_SLOW][-1]),
        service=context.service_of(traffic, group.service),
        replica=None if replica is None else traffic.replicas[replica],
        rows=rows,
        delayed=delayed,
        slowness=slowness,
        final_factor=expectation.usual.factor(last_of(expectation.usual.known(rows))),
        normal_replicas=[traffic.replicas[place] for place in normal],
        is_patchy=is_patchy,
    )


def _is_mild_but_for(context: CheckContext, group: _Group, span: SlowSpan) -> bool:
    rest = np.setdiff1d(_served_in(context.traffic, group), span.rows)
    factors = (context.expectations[other.slowness.measure].usual.factor(rest) for other in group.spans)
    return not any(factor >= context.limits.slow_factor for factor in factors)


def _served_in(traffic: Traffic, group: _Group) -> Indexes:
    rows = traffic.sent_in(group.start_s, group.last_sent_s)
    return np.compress(traffic.is_ok[rows] & (traffic.service[rows] == group.service), rows)


def _from_the_leap(context: CheckContext, rows: Indexes) -> Indexes:
    """A sudden, large delay may follow a mild spell of bad luck, which is then no part of it."""
    if not (reply := context.expectations.get(Measure.REPLY)) or len(known := reply.usual.known(rows)) < FEWEST_SLOW:
        return rows
    leap = int(np.argmin(np.cumsum(reply.usual.logs[known] - DOUBLE))) + 1
    before, after = known[:leap][-FEWEST_SLOW:], known[leap:][:FEWEST_SLOW]
    is_leap = (
        len(after) == FEWEST_SLOW
        and reply.usual.factor(known[:leap]) < context.limits.least_factor
        and reply.usual.factor(after) >= context.limits.slow_factor * reply.usual.factor(before)
    )
    return np.compress(rows >= after[0], rows) if is_leap else rows


def _from_the_onset(context: CheckContext, rows: Indexes, measure: Measure) -> Indexes:
    """The scan is tuned to a doubling, so a few unlucky requests before a larger delay can start its span early."""
    excess = context.expectations[measure].usual
    if len(known := excess.known(rows)) < 3 * FEWEST_SLOW:
        return rows
    opening = known[: len(known) // 3]
    if (level := median(excess.logs[opening])) < DOUBLE:  # a creep is meant to start mildly
        return rows
    onset = int(np.argmin(np.cumsum([0, *(excess.logs[opening] - level / 2)])))
    was_normal = 0 < onset < len(opening) and median(excess.logs[opening[:onset]]) < DOUBLE / 2
    return np.compress(rows >= known[onset], rows) if was_normal else rows


def _as_felt(context: CheckContext, group: _Group, rows: Indexes) -> Slowness:
    """By the whole reply if that was slow, and otherwise by the measure that was slowest."""
    measures = dict.fromkeys([Measure.REPLY, *(span.slowness.measure for span in group.spans)])
    felt = [Slowness(m, context.expectations[m].usual.factor(rows)) for m in measures if m in context.expectations]
    felt = [slowness for slowness in felt if slowness.factor >= math.exp(DOUBLE / 2)]
    if felt and felt[0].measure is Measure.REPLY:
        return felt[0]
    return max(felt or [span.slowness for span in group.spans], key=lambda slowness: slowness.factor)


def _slow_replica(context: CheckContext, rows: Indexes) -> tuple[int | None, list[int]]:
    """The one replica that was slow, if the others were seen not to be; and those others."""
    traffic = context.traffic
    for measure in (Measure.PACE, Measure.REPLY):
        if expectation := context.expectations.get(measure):
            known = expectation.at_equal_load.known(rows)
            logs = {
                int(replica): median(expectation.at_equal_load.logs[own])
                for replica in np.unique(traffic.replica[known])
                if replica != UNNAMED and len(own := known[traffic.replica[known] == replica]) >= _FEWEST_TO_COMPARE
            }
            if len(logs) > 1 and (worst := max(logs.values())) > DOUBLE / 2:
                most = min(_NORMAL_SHARE_OF_EXCESS * worst, DOUBLE)
                normal = [replica for replica, log in logs.items() if log < most]
                return (max(logs, key=logs.__getitem__), normal) if len(normal) == len(logs) - 1 else (None, [])
    return None, []
