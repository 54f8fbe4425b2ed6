"""One client brought far more work than usual, even allowing for how much everybody else's grew."""

import math
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from perfmodel.what_if import TrafficVariant
from reports.analysis.diagnosis.causes.lane_span import REAL_SCORE, Cause, LaneSpan, Suspect, count_score
from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from telemetry.scan import Floats, Indexes
from telemetry.service.requests import UNNAMED
from telemetry.sql import quote

_LEAST_ADDED_SHARE = 0.25  # of all the work


class NoisyClient(Struct):
    requests: int
    share_before: float  # of the work, as far as its size is known
    share_during: float


def _suspects(span: LaneSpan) -> Iterator[Suspect]:
    return (suspect for part in span.parts() for suspect in _in_part(span, *part))


def _work(span: LaneSpan, rows: Indexes) -> Floats:
    """The seconds that each would take alone.

    A client did not bring the work of reading again what it usually finds in the cache, nor that of trying again.
    """
    lane, baseline, clients = span.lane, span.baseline.rows, span.lane.traffic.client
    cached, prompts = (
        np.bincount(clients[baseline] + 1, tokens[baseline], len(lane.traffic.clients) + 1)[clients[rows] + 1]
        for tokens in (lane.observed.cached_tokens, lane.prompt_tokens)
    )
    usual_unread = lane.prompt_tokens[rows] * (1 - cached / np.maximum(prompts, 1))
    prefill_s = lane.prefill_s[rows] * np.minimum(usual_unread / lane.observed.unread_tokens[rows], 1)
    return np.where(span.is_another_try[rows], 0, (prefill_s + lane.decode_s[rows]) * span.demand(rows))


def _clump_s(span: LaneSpan, clients: Indexes, work_s: Floats, length_s: float) -> float:
    """The work that comes as one independent event: its variance over its mean, by client and bin of the baseline."""
    bins, count = span.baseline_bins(length_s)
    _, cell = np.unique(clients * count + bins, return_inverse=True)
    by_cell_s, by_client_s = np.bincount(cell, work_s), np.bincount(clients, work_s)
    clump_s = (np.square(by_cell_s).sum() - np.square(by_client_s).sum() / count) / by_client_s.sum()
    return float(max(clump_s, work_s.mean()))


def _in_part(span: LaneSpan, rows: Indexes, length_s: float) -> Iterator[Suspect]:
    lane, traffic, baseline = span.lane, span.lane.traffic, span.baseline
    clients, places = np.unique(traffic.client[np.concatenate((baseline.rows, rows))], return_inverse=True)
    baseline_places, places = np.split(places, [len(baseline.rows)])
    baseline_work, work = _work(span, baseline.rows), _work(span, rows)
    before, during = np.bincount(baseline_places, baseline_work, len(clients)), np.bincount(places, work, len(clients))
    time_ratio = length_s / baseline.length_s
    top = int((during - before * time_ratio).argmax())
    if clients[top] == UNNAMED or len(clients) == 1 or not during.any():
        return
    # If everybody's work grew, one client stands out only by luck.
    growth = max(1, (during.sum() - during[top]) / max((before.sum() - before[top]) * time_ratio, 1e-9))
    clump_s = _clump_s(span, baseline_places, baseline_work, length_s)
    score = count_score(before[top] / clump_s, during[top] / growth / clump_s, time_ratio)
    # It was chosen among all the clients, and it is no cause by itself unless the others' work is small beside its own.
    score -= math.log(len(clients))
    usual_s = before[top] * time_ratio * growth
    if not during[top] - usual_s >= _LEAST_ADDED_SHARE * during.sum():
        score = min(score, REAL_SCORE / 2)
    name, own = traffic.clients[clients[top]], rows[places == top]
    unread = lane.observed.unread_tokens[rows] * span.demand(rows)
    has_evicted = unread[places == top].sum() > lane.observed.unread_tokens[baseline.rows].sum() * time_ratio
    brings = [FindingCode.CACHE_LOSS] if has_evicted else []
    is_unsized = bool(not lane.has_prompt_sizes(own) and score >= 2 * REAL_SCORE)
    if is_unsized:  # work that the model cannot see makes the server look slower
        brings += [FindingCode.SLOWDOWN, FindingCode.NETWORK_DELAY]

    def put_back(variant: TrafficVariant) -> None:
        variant.thin(traffic.client[span.replayed] == clients[top], usual_s / during[top])

    if score > 0:
        is_that_client = f"{span.context.sender} = {quote(name)}"
        yield Suspect(
            code=FindingCode.NOISY_CLIENT,
            subject=name,
            facts=NoisyClient(len(own), float(before[top] / before.sum()), float(during[top] / during.sum())),
            score=score,
            put_back=put_back,
            columns=f"{is_that_client} AS is_that_client, count(*) AS requests, median(latency_ms) AS latency_ms",
            brings=tuple(brings),
            is_unsized=is_unsized,
        )


def _needs(context: CheckContext) -> Need | None:
    return None if len(context.traffic.clients) > 1 else Need.CLIENTS


CAUSE = Cause(FindingCode.NOISY_CLIENT, _suspects, _needs)
