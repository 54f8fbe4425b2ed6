"""Tries a remedy before it is given: the incident is replayed with one setting changed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from perfmodel.what_if import ANY_REPLICA, Outcome
from reports.analysis.diagnosis.attribution import Attribution
from reports.analysis.diagnosis.causes.lane_span import LaneSpan
from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import VLLM, CheckContext
from reports.analysis.diagnosis.incidents import Incident
from reports.analysis.diagnosis.lanes import Measure
from telemetry.scan import median

_PIECE_TOKENS = (1024, 256)  # the sizes in which a long prompt might be read
_HELPS = 1.5  # the least factor by which a remedy must shorten the time
_MOST_ERROR = 2.5  # a replay that misses what happened by this factor is not trusted
_OF_LOAD = (
    FindingCode.CACHE_LOSS, FindingCode.HEAVIER_REQUESTS, FindingCode.LONG_PREFILL, FindingCode.NOISY_CLIENT,
    FindingCode.SATURATION, FindingCode.TRAFFIC_SURGE,
)  # fmt: skip


@dataclass
class Trial:
    """The times are the medians of the requests that suffered."""

    key: str  # of the setting
    value: int
    is_wait: bool  # the times are of the longest wait for a token, and not of the whole reply
    seen_s: float
    predicted_s: float

    @property
    def helps(self) -> bool:
        return self.seen_s >= _HELPS * self.predicted_s


def trials(context: CheckContext, incident: Incident) -> list[Trial]:
    """The best value of each setting, the most helpful first. None is tried unless the replay shows what happened."""
    attribution = _attribution(context, incident) if incident.cause.code in _OF_LOAD else None
    if not attribution or attribution.span.lane.traffic.stride > 1 or not len(attribution.harmed_rows):
        return []
    traffic, rows = attribution.span.lane.traffic, attribution.harmed_rows
    waits_s = np.fmax(traffic.ttft_ms[rows], traffic.max_gap_ms[rows]) / 1000
    latency_ms, places = traffic.latency_ms[rows], rows - attribution.span.replayed[0]
    is_mostly_waiting = 2000 * median(waits_s) > median(latency_ms)
    is_wait = incident.cause.code is FindingCode.LONG_PREFILL and is_mostly_waiting

    def time_s(outcome: Outcome) -> float:
        times_s = outcome.longest_silence_s if is_wait else outcome.latency_s
        return median(times_s[places])

    seen_s, replayed_s = median(waits_s if is_wait else latency_ms / 1000), time_s(attribution.as_it_was)
    if not 1 / _MOST_ERROR < seen_s / replayed_s < _MOST_ERROR:
        return []
    found = []
    for key, value in _candidates(attribution, context.program):
        settings, variant = replace(attribution.setup.settings, **{key: value}), attribution.variant.copy()
        if key == "replicas":
            variant.replica[:] = ANY_REPLICA
        predicted_s = time_s(attribution.setup.play(variant, settings)) * seen_s / replayed_s
        found.append(Trial(key, value, is_wait, seen_s, predicted_s))
    # A smaller piece costs throughput, so the larger stands unless the smaller helps again.
    best: dict[str, Trial] = {}
    for trial in found:
        if trial.key not in best or (not best[trial.key].helps and trial.helps):
            best[trial.key] = trial
    return sorted(best.values(), key=lambda trial: (not trial.helps, trial.key == "replicas", trial.predicted_s))


def _attribution(context: CheckContext, incident: Incident) -> Attribution | None:
    if incident.cause.code is not FindingCode.LONG_PREFILL:
        return incident.attribution
    harm = next(harm for harm in incident.harms if harm.finding is incident.cause)
    for lane in context.lanes_in(harm.service):
        if len(held := lane.rows[np.isin(lane.in_context(lane.rows), harm.delayed)]):
            span = LaneSpan(context, lane, min(harm.start_s, lane.traffic.sent_s[held[0]]), harm.end_s, incident.harms)
            return Attribution(span, Measure.REPLY, None, held)
    return None


def _candidates(attribution: Attribution, program: str | None) -> Iterator[tuple[str, int]]:
    lane, settings = attribution.span.lane, attribution.setup.settings
    if lane.observed.is_long[attribution.span.replayed].any() and not lane.is_fpga:
        # Only vLLM can limit one prompt's part of a step. The others can make every step shorter.
        key = "long_prefill_tokens" if program in (None, VLLM) else "token_budget"
        yield from ((key, tokens) for tokens in _PIECE_TOKENS)
    if lane.fit.seats and not lane.is_fpga:
        yield "max_seqs", 2 * settings.max_seqs
    yield "replicas", settings.replicas + 1
