"""Tries a remedy before it is given: the incident is replayed with one setting changed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from perfmodel.what_if import ANY_REPLICA, Outcome
from reports.analysis.diagnosis.attribution import Attribution
from reports.analysis.diagnosis.causes.case import Case
from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import VLLM, CheckContext
from reports.analysis.diagnosis.incidents import Incident
from reports.analysis.diagnosis.lanes import Measure
from telemetry.scan import median

_PIECE_TOKENS = (1024, 256)
_HELPS, _MOST_ERROR = 1.5, 2.5  # both are factors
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
    if not attribution or attribution.case.lane.traffic.stride > 1 or not len(attribution.victims):
        return []
    traffic, rows = attribution.case.lane.traffic, attribution.victims
    waits_s = np.fmax(traffic.ttft_ms[rows], traffic.max_gap_ms[rows]) / 1000
    is_wait = incident.cause.code is FindingCode.LONG_PREFILL and 2000 * median(waits_s) > median(
        traffic.latency_ms[rows]
    )

    def time_s(outcome: Outcome) -> float:
        return median(
            (outcome.longest_silence_s if is_wait else outcome.latency_s)[rows - attribution.case.replayed[0]]
        )

    seen_s, replayed_s = median(waits_s if is_wait else traffic.latency_ms[rows] / 1000), time_s(attribution.as_it_was)
    if not 1 / _MOST_ERROR < seen_s / replayed_s < _MOST_ERROR:
        return []
    found = []
    for key, value in _candidates(attribution, context.program):
        settings, world = replace(attribution.stage.settings, **{key: value}), attribution.world.copy()
        if key == "replicas":
            world.replica[:] = ANY_REPLICA
        found.append(
            Trial(key, value, is_wait, seen_s, time_s(attribution.stage.play(world, settings)) * seen_s / replayed_s)
        )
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
    for lane in (lane for lane in context.lanes if harm.service.contains(lane.service)):
        if len(held := lane.rows[np.isin(lane.in_context(lane.rows), harm.delayed)]):
            case = Case(context, lane, min(harm.start_s, lane.traffic.sent_s[held[0]]), harm.end_s, incident.harms)
            return Attribution(case, Measure.REPLY, None, held)
    return None


def _candidates(attribution: Attribution, program: str | None) -> Iterator[tuple[str, int]]:
    lane, settings = attribution.case.lane, attribution.stage.settings
    if lane.observed.is_long[attribution.case.replayed].any() and not lane.is_fpga:
        # Only vLLM can limit one prompt's part of a step. The others can make every step shorter.
        key = "long_prefill_tokens" if program in (None, VLLM) else "token_budget"
        yield from ((key, tokens) for tokens in _PIECE_TOKENS)
    if lane.fit.seats and not lane.is_fpga:
        yield "max_seqs", 2 * settings.max_seqs
    yield "replicas", settings.replicas + 1
