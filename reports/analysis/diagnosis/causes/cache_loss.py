"""The cached share of prompts fell, so more of each had to be computed."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from reports.analysis.diagnosis.causes.case import REAL_SCORE, Case, Cause, Explanation, timed_requests
from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.contrast import LEAST_RISE, Change, has_cache_fallen

_FEWEST_COUNTED_TOKENS = 1000


class CacheLoss(Struct):
    cached_share_before: float
    cached_share_during: float


def _explain(case: Case) -> Explanation | None:
    if not case.work:
        return None
    change = case.work.cached_share or _by_counters(case)
    if not change or change.score < REAL_SCORE:
        return None
    columns = "sum(cached_tokens) / sum(prompt_tokens) AS cached_share, median(ttft_ms) AS ttft_ms"
    finding = case.finding(FindingCode.CACHE_LOSS, CacheLoss(change.before, change.during), columns)
    return Explanation(finding, case.confidence(change.score), case.first.replica)


def _by_counters(case: Case) -> Change | None:
    """Where replies do not say what was cached. Counters give no spread, so this is never more than possible."""
    context, contrast = case.context, case.contrast
    if not context.readings.has_counters or not np.isnan(context.traffic.cached_tokens[contrast.before]).all():
        return None

    def counted(spans: Sequence[tuple[float, float]]) -> tuple[float, float]:
        hits, queries = context.db.values(
            f"SELECT sum(prefix_hits), sum(prefix_queries) FROM {context.readings.during(spans)}"
        )
        is_enough = (queries or 0) >= _FEWEST_COUNTED_TOKENS and hits is not None
        return (
            (hits / queries, hits / sum(end_s - start_s for start_s, end_s in spans))
            if is_enough
            else (math.nan, math.nan)
        )

    (before, hits_before), (during, hits_during) = (
        counted(contrast.pieces),
        counted([(contrast.start_s, contrast.end_s)]),
    )
    is_lost = has_cache_fallen(before, during) and hits_during * LEAST_RISE <= hits_before
    return Change(before, during, REAL_SCORE) if is_lost else None


def _needs(context: CheckContext) -> Need | None:
    is_known = not np.isnan(context.traffic.cached_tokens).all() or context.has("samples", "prefix_hits_total NOT NULL")
    return timed_requests(context) or (None if is_known or context.is_fpga else Need.CACHED_TOKENS)


CAUSE = Cause(FindingCode.CACHE_LOSS, _explain, _needs)
