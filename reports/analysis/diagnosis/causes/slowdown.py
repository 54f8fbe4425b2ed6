"""The same work at the same load takes longer, suddenly or by a creep."""

import math

import numpy as np
from msgspec import Struct

from perfmodel.what_if import TrafficVariant
from reports.analysis.diagnosis.causes.lane_span import DRIFT, LEAST_RISE, REAL_SCORE, Cause, LaneSpan, Suspect
from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.lanes import MODEL_ERROR_FACTOR, Excess, Measure
from reports.analysis.diagnosis.thresholds import FEWEST_REQUESTS, FEWEST_TO_COMPARE
from telemetry.scan import Indexes

_CREEP_GROWTH = 1.25  # from the span's first third to its last
_CREEP_START_SHARE = 0.7  # of its last third's excess, at most, in its first
COLUMNS = "backend, count(*) AS requests, median(latency_ms) AS latency_ms, median(ttft_ms) AS ttft_ms"


class Slowdown(Struct):
    measure: Measure
    factor: float  # at equal load; for a creep, at its end
    is_creep: bool
    normal_replicas: list[str]
    sizes_known: bool


def last_of(rows: Indexes) -> Indexes:
    """The last tenth, which shows where a creep had got to."""
    return rows[-max(FEWEST_REQUESTS, len(rows) // 10) :]


def slower(span: LaneSpan, excess: Excess) -> tuple[Slowdown, str | None, Indexes, float] | None:
    """If the span was slower by that measure: the facts, the replica, the rows that show it, and its score."""
    lane, best = span.lane, None
    for part in (span.rows, *(rows for rows, _ in span.parts())):
        replica, normal = lane.odd_replica(excess, part)
        rows = excess.known(lane.traffic.on_replica(replica, part))
        if len(rows) >= FEWEST_TO_COMPARE and (factor := excess.factor(rows)) >= LEAST_RISE:
            score = math.log(factor) ** 2 / (excess.deviation**2 * excess.variance_inflation / len(rows) + DRIFT**2) / 2
            # The whole span is preferred, unless it is in doubt and an opening is far clearer.
            if best is None or 2 * best[0] < min(score, 8 * REAL_SCORE):
                best = score, replica, normal, rows
    if best is None:
        return None
    score, replica, normal, rows = best
    early, _, late = map(excess.factor, np.array_split(rows, 3)) if len(rows) >= 3 * FEWEST_REQUESTS else (1, 1, 1)
    is_creep = late >= _CREEP_GROWTH * early and math.log(early) <= _CREEP_START_SHARE * math.log(late)
    is_sized = lane.is_sized(excess.measure, rows)
    factor = excess.factor(last_of(rows) if is_creep else rows)
    return Slowdown(excess.measure, factor, is_creep, normal, is_sized), replica, rows, score


def _suspect(span: LaneSpan) -> Suspect | None:
    def put_back(variant: TrafficVariant) -> None:
        variant.slowness[:] = np.minimum(variant.slowness, 0)

    # A sample shows only roughly what load each request met, so there any slow reply may be the server's doing.
    is_sampled = span.lane.traffic.stride > 1
    if not (found := slower(span, span.lane.reply if is_sampled else span.lane.speed)):
        return None
    facts, replica, _, score = found
    own_time = "infer_ms" if facts.measure is Measure.COMPUTE else "tpot_ms"
    return Suspect(
        code=FindingCode.SLOWDOWN,
        subject=replica,
        facts=facts,
        score=score,
        put_back=put_back,
        columns=f"{COLUMNS}, median({own_time}) AS {own_time}",
        # Where only one replica was slow, the others show that the traffic was not to blame.
        is_mimicked=not (replica or (facts.sizes_known and not is_sampled)),
        is_slight=not replica and facts.factor < MODEL_ERROR_FACTOR,
    )


CAUSE = Cause((FindingCode.SLOWDOWN,), _suspect, is_the_servers=True)
