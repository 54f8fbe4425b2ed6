"""First tokens came late, though the tokens after them kept their pace.

A time that is the same for every request was spent outside the engine. One that grows with the prompt was spent reading
it: the cache was lost unseen, or the server was slower at it.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct

from perfmodel.what_if import TrafficVariant
from reports.analysis.diagnosis.causes.cache_loss import CacheLoss
from reports.analysis.diagnosis.causes.lane_span import LEAST_RISE, Cause, LaneSpan, Suspect
from reports.analysis.diagnosis.causes.slowdown import COLUMNS, slower
from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from telemetry.scan import Floats, deviation, median

_MOST_SPREAD_SHARE = 0.3  # of a delay that is the same for all
_FEWEST_COUNTED_TOKENS = 1000


class NetworkDelay(Struct):
    added_ms: float
    normal_replicas: list[str]


def _spread_share(values: Floats) -> float:
    return deviation(values) / max(median(values), 1e-9)


def _put_back(variant: TrafficVariant) -> None:
    variant.late_s[:] = np.minimum(variant.late_s, 0)


def _suspects(span: LaneSpan) -> Iterator[Suspect]:
    lane, late = span.lane, span.lane.lateness
    loss = functools.cache(lambda: _loss_by_counters(span))
    for slowdown, replica, rows, score in slower(span, late):
        suspect = Suspect(
            code=FindingCode.SLOWDOWN, subject=replica, facts=slowdown, score=score, put_back=_put_back, columns=COLUMNS
        )
        is_cache_unseen, waits_for_no_prefill = not lane.has_cached_tokens(rows), lane.is_early_header[rows].all()
        spread = _spread_share(late.added_s[rows])
        is_fixed = waits_for_no_prefill or spread <= 2 * _spread_share(np.expm1(late.logs[rows]))
        if is_cache_unseen and (facts := loss()):
            suspect.code, suspect.facts = FindingCode.CACHE_LOSS, facts
        elif is_fixed and spread < _MOST_SPREAD_SHARE:
            suspect.code = FindingCode.NETWORK_DELAY
            suspect.facts = NetworkDelay(1000 * median(late.added_s[rows]), slowdown.normal_replicas)
            # A lost cache would look the same, unless only one replica was late or the headers wait for no prefill.
            suspect.is_mimicked = is_cache_unseen and not replica and not waits_for_no_prefill
        else:
            suspect.is_mimicked = True
        yield suspect


def _loss_by_counters(span: LaneSpan) -> CacheLoss | None:
    def cached_share(spans_s: Sequence[tuple[float, float]]) -> float:
        growth = span.context.readings.during(spans_s)
        hits, queries = span.context.db.values(f"SELECT sum(prefix_hits), sum(prefix_queries) FROM {growth}")
        return hits / queries if (queries or 0) >= _FEWEST_COUNTED_TOKENS and hits is not None else math.nan

    if not span.context.readings.has_counters:
        return None
    before, during = cached_share(span.baseline.spans_s), cached_share([(span.start_s, span.last_sent_s)])
    return CacheLoss(before, during) if 1 - during >= LEAST_RISE**2 * (1 - before) else None


def _needs(context: CheckContext) -> Need | None:
    return None if all(np.isfinite(lane.lateness.logs).any() for lane in context.lanes) else Need.FIRST_TOKENS


CAUSE = Cause(FindingCode.NETWORK_DELAY, _suspects, _needs, is_the_servers=True)
