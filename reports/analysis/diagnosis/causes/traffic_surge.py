"""More requests came, from many clients."""

import numpy as np
from msgspec import Struct

from reports.analysis.diagnosis.causes.case import REAL_SCORE, Case, Cause, Explanation, timed_requests
from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.expectation import Measure
from telemetry.service.requests import UNNAMED


class Surge(Struct):
    requests_per_s_before: float
    requests_per_s_during: float
    clients: int | None


def _explain(case: Case) -> Explanation | None:
    if not (case.work and (rate := case.work.rate) and rate.score >= REAL_SCORE):
        return None
    sizes = [size.ratio for size in case.work.sizes.values() if size.score >= REAL_SCORE]
    # Clients that try again add requests to a slow server, but do not make it slower at equal load.
    slower = case.speed.factor if case.speed and case.speed.measure is not Measure.REPLY else 1
    if rate.ratio < max([slower, *sizes]):
        return None
    traffic = case.context.traffic
    clients = np.unique(traffic.client[traffic.sent_in(case.contrast.start_s, case.contrast.end_s)])
    facts = Surge(rate.before, rate.during, int((clients != UNNAMED).sum()) or None if traffic.stride == 1 else None)
    columns = "count(*) AS requests, count(DISTINCT visitor) AS clients, median(latency_ms) AS latency_ms"
    return Explanation(case.finding(FindingCode.TRAFFIC_SURGE, facts, columns), case.confidence(rate.score))


CAUSE = Cause(FindingCode.TRAFFIC_SURGE, _explain, timed_requests)
