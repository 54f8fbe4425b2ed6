"""Requests are served, but slowly.

`slow_spans` finds the candidates, and those that overlap are joined. A busy server is slow now and then by luck, so a
joined span is a harm only if one of these holds:

- the server was slower than usual at equal load, beyond chance;
- it was so much slower than usual that the reason does not matter;
- a change to the server is on record at its onset;
- something changed with it beyond chance, and a replay shows that this change brought the delay.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from reports.analysis.diagnosis.attribution import REAL_SHARE, Attribution
from reports.analysis.diagnosis.causes import WORKLOAD_CODES
from reports.analysis.diagnosis.causes.lane_span import REAL_SCORE, LaneSpan
from reports.analysis.diagnosis.codes import FindingCode, HarmKind
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import Finding, Spanning, overlaps
from reports.analysis.diagnosis.harms.harm import Harm, SlowHarm
from reports.analysis.diagnosis.harms.slow_spans import SlowSpan, slow_spans, strays
from reports.analysis.diagnosis.lanes import Excess, LaneModel, Measure
from reports.analysis.diagnosis.on_record import SLOW_THE_SERVER, on_record
from reports.analysis.diagnosis.thresholds import FEWEST_REQUESTS, FEWEST_TO_COMPARE, FEWEST_TO_LEARN, SAME_MOMENT_S
from reports.analysis.diagnosis.usual import LOG_2
from telemetry.scan import Indexes, median
from telemetry.service.requests import UNNAMED
from telemetry.spans import join_neighbours

_APART_SHARE = 0.25  # two spans are joined if the gap between them is this small a share of their lengths
_DOMINANT_SHARE = 0.35  # of a span's requests. If one client sent as many, the span may be just that client's
_FEWEST_PRECEDENTS = 2
_CHOSEN_SPAN_MARGIN = 2.5  # a span was chosen for being slow, so it is likely to hold more work than most
_MILD = 2.5  # a factor that a spell of bad luck can reach


@dataclass(eq=False)
class _Group:
    spans: list[SlowSpan]
    start_s: float
    last_sent_s: float
    end_s: float

    @property
    def is_proven(self) -> bool:
        return any(span.is_proven for span in self.spans)

    def __add__(self, later: "_Group") -> "_Group":
        last_sent_s, end_s = max(self.last_sent_s, later.last_sent_s), max(self.end_s, later.end_s)
        return _Group(self.spans + later.spans, self.start_s, last_sent_s, end_s)


@dataclass
class SlowSearch:
    one_client: list[SlowSpan] = field(default_factory=list)  # it was slow, with no other client to compare it with
    unproven: list[SlowSpan] = field(default_factory=list)  # slower than usual, but within what luck can do

    def harms(self, context: CheckContext, others: Sequence[Harm], findings: Sequence[Finding]) -> Iterator[SlowHarm]:
        changes = [finding for finding in findings if finding.code in SLOW_THE_SERVER]
        for lane in context.lanes:
            groups = sorted(self._harmful(context, lane, others, changes), key=lambda group: group.start_s)
            harms = [_harm(lane, group) for group in join_neighbours(groups, _are_near, _Group.__add__)]
            self.unproven += strays(context, lane, [*others, *harms])
            yield from harms

    def _harmful(
        self, context: CheckContext, lane: LaneModel, others: Sequence[Harm], changes: Sequence[Finding]
    ) -> list[_Group]:
        spans = sorted(self._shared(lane, slow_spans(context, lane)), key=lambda span: span.start_s)
        # Large prompts make long stretches look slow by the last measure, so it speaks only where no other does.
        sized = _groups([span for span in spans if span.excess is not lane.felt[-1]])
        # Where milder spells of queueing come again and again, a worse one is expected too, and proves nothing.
        if sum(not group.is_proven for group in sized) >= _FEWEST_PRECEDENTS:
            for span in (span for span in spans if span.excess is lane.reply and not span.is_patchy):
                span.is_proven &= lane.reply.factor(span.rows) >= 2 * context.limits.slow_factor
        # The spans in doubt stay in the baseline that each of them is judged by: they show what luck can do.
        known: list[Spanning] = [*others, *(group for group in sized if group.is_proven)]
        harmful: list[_Group] = []
        for group in (*sized, *_groups([span for span in spans if span.excess is lane.felt[-1]])):
            if group not in sized and overlaps(group.start_s, group.end_s, harmful):
                continue
            felt = [span for span in group.spans if _matters(context, span)]
            if group.is_proven or (felt and _has_a_cause(context, _harm(lane, group), known, changes)):
                harmful.append(group)
            else:
                self.unproven += felt
        return harmful

    def _shared(self, lane: LaneModel, spans: Iterator[SlowSpan]) -> Iterator[SlowSpan]:
        """The spans that were not just one client's."""
        for span in spans:
            others = _other_clients(lane, span)
            if others is not None and len(others) < FEWEST_TO_COMPARE:
                self.one_client += [span] if span.is_proven else []
            elif others is None or span.excess.factor(others) > math.exp(LOG_2 / 2):
                yield span


def _groups(spans: list[SlowSpan]) -> list[_Group]:
    singles = [_Group([span], span.start_s, span.last_sent_s, span.end_s) for span in spans]
    return join_neighbours(singles, lambda a, b: b.start_s - a.end_s <= SAME_MOMENT_S, _Group.__add__)


def _matters(context: CheckContext, span: SlowSpan) -> bool:
    """Whether a delay that the load explains is large enough to tell. A first token that doubles is hardly felt."""
    return span.excess.measure is not Measure.FIRST_TOKEN or span.factor >= context.limits.slow_factor


def _has_a_cause(context: CheckContext, harm: SlowHarm, known: Sequence[Spanning], changes: Sequence[Finding]) -> bool:
    is_noticed = 1000 * median(harm.felt.added_s[harm.rows]) >= context.limits.noticed_ms
    if is_noticed and on_record(context, FindingCode.SLOWDOWN, harm, changes):
        return True
    span = LaneSpan(context, harm.lane, harm.lead_in_s, harm.last_sent_s, known)
    attribution = Attribution(span, harm.felt.measure, harm.replica)
    of_work = _CHOSEN_SPAN_MARGIN * context.threshold(len(harm.lane.rows))
    # Where prompts have no sizes, a server that looks slower may only have had larger ones.
    may_be_work = not harm.lane.has_prompt_sizes(harm.rows)
    plain = [
        one
        for one in attribution.suspects
        if one.score >= (of_work if one.code in WORKLOAD_CODES or (may_be_work and one.is_mimicked) else 2 * REAL_SCORE)
    ]
    plain = [one for one in plain if (is_noticed and harm.lane.traffic.stride == 1) or one.code in WORKLOAD_CODES]
    return bool(plain) and any(attribution.largest_shares.get(one.code, 0) >= REAL_SHARE for one in plain)


def _other_clients(lane: LaneModel, span: SlowSpan) -> Indexes | None:
    """The other clients' requests during a span that one client dominated, or None if there is no such doubt.

    That client's requests may just be large, or be waiting for each other, so only the others' show a slow server.
    """
    traffic = lane.traffic
    clients, counts = np.unique(traffic.client[span.rows], return_counts=True)
    top, is_plain = clients[counts.argmax()], span.is_proven and lane.is_sized(span.excess.measure, span.rows)
    if is_plain or top == UNNAMED or counts.max() < _DOMINANT_SHARE * len(span.rows):
        return None
    meanwhile = span.excess.known(traffic.sent_in(span.start_s, span.last_sent_s))
    elsewhere = (traffic.client[lane.rows] == top).sum() - (traffic.client[meanwhile] == top).sum()
    is_the_usual_client = 2 * elsewhere >= len(lane.rows) - len(meanwhile)
    return None if is_the_usual_client else np.compress(traffic.client[meanwhile] != top, meanwhile)


def _are_near(earlier: _Group, later: _Group) -> bool:
    lengths_s = earlier.end_s - earlier.start_s + later.end_s - later.start_s
    return later.start_s - earlier.end_s <= max(SAME_MOMENT_S, _APART_SHARE * lengths_s)


def _harm(lane: LaneModel, group: _Group) -> SlowHarm:
    traffic = lane.traffic
    rows = traffic.sent_in(group.start_s, group.last_sent_s)
    rows = rows[lane.observed.is_timed[rows]]
    # The server's own fault may follow a mild spell of bad luck, which is then no part of it.
    own = [span for span in group.spans if span.is_proven and span.excess not in lane.felt]
    first = min((span.rows[0] for span in own), default=0)
    if lane.reply.factor(rows[rows < first]) < _MILD:
        rows = rows[rows >= first]
    replica = lane.odd_replica(lane.speed, rows)[0] or lane.odd_replica(lane.lateness, rows)[0]
    rows = traffic.on_replica(replica, rows)
    patches = [span.rows for span in group.spans if span.is_patchy]
    if is_patchy := bool(patches) and not replica and _most_felt(lane, group, rows).factor(rows) < math.exp(LOG_2 / 2):
        rows = np.unique(np.concatenate(patches))
    rows = _from_the_onset(_most_felt(lane, group, rows), rows)
    felt = _most_felt(lane, group, rows)
    delayed = rows[is_delayed] if (is_delayed := felt.logs[rows] > LOG_2 / 2).any() else rows
    return SlowHarm(
        kind=HarmKind.SLOW,
        service=lane.service,
        replica=replica,
        start_s=float(traffic.sent_s[rows[0]]),
        end_s=group.end_s,
        evident_s=float(np.sort(traffic.end_s[delayed])[:FEWEST_REQUESTS][-1]),
        delayed=lane.in_context(delayed),
        lane=lane,
        rows=rows,
        last_sent_s=group.last_sent_s,
        felt=felt,
        is_patchy=is_patchy,
    )


def _from_the_onset(excess: Excess, rows: Indexes) -> Indexes:
    """The scan is tuned to a doubling, so a few unlucky requests before a larger delay can start its span early."""
    if len(known := excess.known(rows)) < FEWEST_TO_LEARN:
        return rows
    opening = known[: len(known) // 2]
    if (level := median(excess.logs[opening[len(opening) // 2 :]])) < LOG_2:  # a creep is meant to start mildly
        return rows
    onset = int(np.argmin(np.cumsum([0, *(excess.logs[opening] - level / 2)])))
    was_normal = 0 < onset < len(opening) and median(excess.logs[opening[:onset]]) < min(level / 3, LOG_2)
    return np.compress(rows >= known[onset], rows) if was_normal else rows


def _most_felt(lane: LaneModel, group: _Group, rows: Indexes) -> Excess:
    """The whole reply if that was slow, and otherwise the measure that was slowest."""
    if lane.reply.factor(rows) >= math.exp(LOG_2 / 2):
        return lane.reply
    return max((span.excess for span in group.spans), key=lambda excess: np.nan_to_num(excess.factor(rows)))
