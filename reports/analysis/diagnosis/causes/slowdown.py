"""The same work at the same load takes longer, suddenly or by a creep."""

import math

import numpy as np
from msgspec import Struct

from reports.analysis.diagnosis.causes.case import Case, Cause, Explanation, timed_requests
from reports.analysis.diagnosis.codes import Confidence, FindingCode
from reports.analysis.diagnosis.contrast import LEAST_RISE
from reports.analysis.diagnosis.expectation import Measure
from reports.analysis.diagnosis.harms.harm import SlowHarm
from reports.analysis.diagnosis.harms.slow_spans import FEWEST_SLOW, last_of
from telemetry.scan import Indexes

_FLAT_RATE = 1.15
_CREEP_GROWTH = 1.25  # from the span's first third to its last
_CREEP_START_SHARE = 0.7  # of its last third's excess, at most, in its first


class Slowdown(Struct):
    measure: Measure
    factor: float  # at equal load; for a creep, at its end
    is_creep: bool
    normal_replicas: list[str]
    sizes_known: bool


def _explain(case: Case) -> Explanation | None:
    slow, context = case.slow, case.context
    if not slow or slow.is_patchy or not (found := _slower_by(case, slow)):
        return None
    measure, excess = found[0], context.expectations[found[0]].at_equal_load
    rows = excess.known(found[1])
    early, _, late = map(excess.factor, np.array_split(rows, 3)) if len(rows) >= 3 * FEWEST_SLOW else (1.0, 1.0, 1.0)
    is_creep = late >= _CREEP_GROWTH * early and math.log(early) <= _CREEP_START_SHARE * math.log(late)
    sizes_known = context.expectations[measure].is_sized(rows)
    factor = excess.factor(last_of(rows) if is_creep else rows)
    facts = Slowdown(measure, factor, is_creep, slow.normal_replicas, sizes_known)
    columns = "backend, count(*) AS requests, median(latency_ms) AS latency_ms, median(tpot_ms) AS tpot_ms"
    columns += ", median(infer_ms) AS infer_ms" * context.is_fpga
    # Where only one replica was slow, the others show that the traffic was not to blame.
    is_sure = (
        facts.factor >= LEAST_RISE and (sizes_known or bool(slow.replica)) and not context.figures.generator.limited
    )
    finding = case.finding(FindingCode.SLOWDOWN, facts, columns, slow.replica)
    return Explanation(finding, Confidence.LIKELY if is_sure else Confidence.POSSIBLE, slow.replica)


def _slower_by(case: Case, slow: SlowHarm) -> tuple[Measure, Indexes] | None:
    """The measure by which the server was slower, and the requests that show it."""
    if case.speed and case.is_slower_at_equal_load:
        return case.speed.measure, slow.rows
    if case.speed:  # a queue outlasts the slowness that made it
        onset = slow.rows[: max(FEWEST_SLOW, len(slow.rows) // 3)]
        if (
            case.context.expectations[case.speed.measure].at_equal_load.factor(onset)
            >= case.context.limits.least_factor
        ):
            return case.speed.measure, onset
    if first_token := case.context.expectations.get(Measure.FIRST_TOKEN):
        rows = first_token.at_equal_load.known(slow.rows)
        if (
            2 * len(rows) >= len(slow.rows)
            and first_token.at_equal_load.factor(rows) >= case.context.limits.least_factor
        ):
            return Measure.FIRST_TOKEN, slow.rows
    # A slower server holds more requests, which then seem to explain its delay. But no more of them came.
    is_flat = case.work and case.work.rate_ratio <= _FLAT_RATE and not case.context.is_closed_load
    return (Measure.REPLY, slow.rows) if is_flat and case.speed and case.speed.measure is Measure.REPLY else None


CAUSE = Cause(FindingCode.SLOWDOWN, _explain, timed_requests)
