"""One long prompt kept the others waiting. The harm and its cause are seen together."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, HarmKind
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import Finding, overlaps
from reports.analysis.diagnosis.harms.harm import Harm
from reports.analysis.diagnosis.lanes import LaneModel
from reports.analysis.diagnosis.thresholds import FEWEST_TO_COMPARE, FEWEST_TO_LEARN
from telemetry.scan import median
from telemetry.service.spells import HeldUp

_FEWEST_HELD = 2


class LongPrefill(Struct):
    prompt_tokens: int
    usual_prompt_tokens: int
    held: int


def long_prefills(context: CheckContext) -> Iterator[Harm]:
    """The model finds the prompts that slowed the others. The timeline adds those that stopped all output."""
    held_up = [one for lane in context.lanes if not lane.is_fpga for one in _held_up_by_prefills(context, lane)]
    held_up += [one for one in context.timeline.held_up if not overlaps(one.start_s, one.end_s, held_up)]
    traffic, columns = context.traffic, "sent_at, client, prompt_tokens, ttft_ms, max_gap_ms, latency_ms"
    for one in (one for one in held_up if not _was_slow_already(context, one)):
        sent = context.during(one.sent_s - 0.001, one.sent_s + 0.001).requests
        rows = context.on_service(one.lane.service, traffic, traffic.open_in(one.start_s, one.end_s))
        rows = rows[np.abs(traffic.sent_s[rows] - one.sent_s) > 0.001]
        rows = traffic.on_replica(one.lane.replica, rows)
        sender = context.db.value(f"SELECT coalesce({context.sender}, client) FROM {sent}")
        facts = LongPrefill(one.prompt_tokens, one.usual_prompt_tokens, one.held)
        query = context.evidence(columns, "requests", one.sent_s, one.end_s, order="sent_at", margin_s=10)
        finding = Finding(FindingCode.LONG_PREFILL, one.start_s, one.end_s, facts, query, sender)
        held = rows[np.argsort(-traffic.latency_ms[rows])[: one.held]]
        yield Harm(HarmKind.SLOW, one.lane.service, one.lane.replica, one.start_s, one.end_s, finding, delayed=held)


def _was_slow_already(context: CheckContext, held_up: HeldUp) -> bool:
    """In a busy spell, or the backlog of a silence, everybody waits, and some prompt is always the longest."""
    for lane in context.lanes_in(held_up.lane.service):
        ahead = lane.traffic.on_replica(held_up.lane.replica, lane.traffic.open_in(held_up.sent_s, held_up.sent_s))
        is_backlog = lane.traffic.is_held[ahead[lane.traffic.sent_s[ahead] < held_up.sent_s]].sum() >= FEWEST_TO_COMPARE
        rows = lane.traffic.on_replica(held_up.lane.replica, lane.reply.known(lane.rows))
        before = rows[lane.traffic.end_s[rows] < held_up.start_s][-FEWEST_TO_LEARN:]
        factor = max(lane.reply.factor(before), lane.reply.factor(before[-FEWEST_TO_COMPARE:]))
        if is_backlog or factor >= context.limits.least_factor:
            return True
    return False


def _held_up_by_prefills(context: CheckContext, lane: LaneModel) -> Iterator[HeldUp]:
    """Most of the others lost about as much time as they shared with its prefill, and no other prompt was like it."""
    traffic, unread, prefill = lane.traffic, lane.observed.unread_tokens, lane.fit.work.prefill
    is_long = lane.observed.is_long & ~traffic.is_held & (prefill.seen_s >= context.limits.sustained_s)
    for row in lane.rows[is_long[lane.rows]]:
        start_s, end_s = prefill.from_s[row] + traffic.sent_s[0], prefill.to_s[row] + traffic.sent_s[0]
        length_s = prefill.seen_s[row]
        around = traffic.sent_in(start_s - length_s, end_s + length_s)
        rows = np.setdiff1d(traffic.open_in(start_s, end_s), row)
        rows = rows[traffic.replica[rows] == traffic.replica[row]]
        shared_s = np.minimum(traffic.end_s[rows], end_s) - np.maximum(traffic.sent_s[rows], start_s)
        took_s, usual_s = traffic.latency_ms[rows] / 1000, lane.usual_reply_s[rows]
        held = int((took_s >= np.maximum(usual_s + shared_s / 2, context.limits.slow_factor * usual_s)).sum())
        long_tokens_around = unread[around] @ lane.observed.is_long[around]
        if held >= max(_FEWEST_HELD, len(rows) / 2) and 2 * unread[row] > long_tokens_around:
            yield HeldUp(
                lane=lane.lane_of(row),
                start_s=float(start_s),
                end_s=float(end_s),
                held=held * traffic.stride,
                sent_s=float(traffic.sent_s[row]),
                prompt_tokens=round(lane.prompt_tokens[row]),
                usual_prompt_tokens=round(median(lane.prompt_tokens)),
            )


def may_be_a_long_prefill(context: CheckContext, lane: LaneModel, harms: Sequence[Harm]) -> bool:
    """Whether a long prompt was there as a harm began, or while even one other request was far slower."""
    traffic, is_long = lane.traffic, lane.observed.is_long
    far = lane.rows[((lane.reply.logs > math.log(context.limits.slow_factor)) & ~is_long)[lane.rows]]
    spans_s = [(harm.start_s, harm.evident_s) for harm in harms]
    spans_s += zip(traffic.sent_s[far], traffic.end_s[far], strict=True)
    return bool(is_long.any()) and any(is_long[traffic.open_in(*span_s)].any() for span_s in spans_s)
