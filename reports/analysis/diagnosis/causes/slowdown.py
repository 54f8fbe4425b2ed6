"""The same work at the same load takes longer, suddenly or by a creep."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from perfmodel.what_if import TrafficVariant
from reports.analysis.diagnosis.causes.lane_span import DRIFT, LEAST_RISE, Cause, LaneSpan, Suspect
from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.lanes import MODEL_ERROR_FACTOR, Excess, Measure
from reports.analysis.diagnosis.thresholds import FEWEST_REQUESTS, FEWEST_TO_COMPARE, FEWEST_TO_LEARN
from telemetry.scan import Indexes, median

_CREEP_GROWTH = 1.25  # from the span's first third to its last
_CREEP_START_SHARE = 0.7  # of its last third's excess, at most, in its first
_COSTLY_TOKENS = 2000  # a prompt that holds the others up noticeably once it is no longer cached
COLUMNS = "backend, count(*) AS requests, median(latency_ms) AS latency_ms, median(ttft_ms) AS ttft_ms"


class Slowdown(Struct):
    measure: Measure
    factor: float  # at equal load; for a creep, at its end
    is_creep: bool
    normal_replicas: list[str]
    sizes_known: bool
    may_be_the_cache: bool  # prompts were long, and nothing says how much of them was cached


class Slower(NamedTuple):
    facts: Slowdown
    replica: str | None
    rows: Indexes  # that show it
    score: float


def last_of(rows: Indexes) -> Indexes:
    """The last tenth, which shows where a creep had got to."""
    return rows[-max(FEWEST_REQUESTS, len(rows) // 10) :]


def slower(span: LaneSpan, excess: Excess) -> Iterator[Slower]:
    """For each part of the span that was slower by that measure."""
    lane = span.lane
    for part in (span.rows, *(rows for rows, _ in span.parts())):
        replica, normal = lane.odd_replica(excess, part)
        rows = excess.known(lane.traffic.on_replica(replica, part))
        if len(rows) >= FEWEST_TO_COMPARE and (factor := excess.factor(rows)) >= LEAST_RISE:
            score = math.log(factor) ** 2 / (excess.deviation**2 * excess.variance_inflation / len(rows) + DRIFT**2) / 2
            is_creep, is_sized = _is_a_creep(excess, rows), lane.is_sized(excess.measure, rows)
            factor = excess.factor(last_of(rows)) if is_creep else factor
            is_costly = median(lane.prompt_tokens[rows]) >= _COSTLY_TOKENS
            may_be_the_cache = is_costly and not replica and not lane.has_cached_tokens(rows)
            facts = Slowdown(excess.measure, factor, is_creep, normal, is_sized, may_be_the_cache)
            yield Slower(facts, replica, rows, score)


def _is_a_creep(excess: Excess, rows: Indexes) -> bool:
    early, _, late = map(excess.factor, np.array_split(rows, 3))
    return len(rows) >= FEWEST_TO_LEARN and late >= _CREEP_GROWTH * early and early <= late**_CREEP_START_SHARE


def _suspects(span: LaneSpan) -> Iterator[Suspect]:
    def put_back(variant: TrafficVariant) -> None:
        variant.slowness[:] = np.minimum(variant.slowness, 0)

    # A sample shows only roughly what load each request met, so there any slow reply may be the server's doing.
    lane, is_sampled = span.lane, span.lane.traffic.stride > 1
    for facts, replica, _, score in slower(span, lane.reply if is_sampled else lane.speed):
        own_time = "infer_ms" if facts.measure is Measure.COMPUTE else "tpot_ms"
        yield Suspect(
            code=FindingCode.SLOWDOWN,
            subject=replica,
            facts=facts,
            score=score,
            put_back=put_back,
            columns=f"{COLUMNS}, median({own_time}) AS {own_time}",
            # Where only one replica was slow, the others show that the traffic was not to blame.
            is_mimicked=not replica and (is_sampled or facts.may_be_the_cache or not facts.sizes_known),
            is_slight=not replica and facts.factor < MODEL_ERROR_FACTOR,
        )


CAUSE = Cause(FindingCode.SLOWDOWN, _suspects, is_the_servers=True)
