"""A replica that usually takes a share of the requests took none, so the others took them all."""

import heapq
import math
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from perfmodel.what_if import ANY_REPLICA, TrafficVariant
from reports.analysis.diagnosis.causes.lane_span import Cause, LaneSpan, Suspect
from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from telemetry.scan import variance_inflation
from telemetry.service.requests import UNNAMED


class LostCapacity(Struct):
    usual_share: float | None  # of the requests
    requests: int | None  # that went to the others meanwhile


def _absences(span: LaneSpan) -> Iterator[Suspect]:
    places, first = span.lane.traffic.replica, span.judged[0]
    before, end = span.baseline.rows[span.baseline.rows < first], span.judged[len(span.judged) // 3]

    def put_back(variant: TrafficVariant) -> None:
        variant.replica[:] = ANY_REPLICA

    for place in np.setdiff1d(places[before], UNNAMED):
        # The span's edges are not quite the fault's, so take this replica's gap at a third of the way through it.
        own = np.flatnonzero(places == place)
        last, back = own[own < end].max(), own[own >= end].min(initial=len(places))
        was_own = places[before[before <= last]] == place
        missed, share = int((places[last + 1 : back] != UNNAMED).sum()), float(was_own.mean())
        if 2 * missed >= len(span.judged) // 3 and 0 < share < 1:
            runs = variance_inflation(was_own.astype(float), math.sqrt(share * (1 - share)))
            yield Suspect(
                code=FindingCode.LOST_CAPACITY,
                subject=span.lane.traffic.replicas[place],
                facts=LostCapacity(share, missed),
                score=-missed * math.log(1 - share) / runs - math.log(len(span.judged)),
                put_back=put_back,
                columns="backend, count(*) AS requests, median(latency_ms) AS latency_ms",
            )


def _suspects(span: LaneSpan) -> list[Suspect]:
    """Its suspects are different replicas, and not parts of the span, so only the surest is given."""
    return heapq.nlargest(1, (one for one in _absences(span) if one.score > 0), key=lambda one: one.score)


def _needs(context: CheckContext) -> Need | None:
    return None if context.traffic.replicas else Need.REPLICAS_NAMED


CAUSE = Cause(FindingCode.LOST_CAPACITY, _suspects, _needs)
