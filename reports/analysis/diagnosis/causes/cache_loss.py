"""The cached share of prompts fell, so more of each had to be computed."""

import functools
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from perfmodel.what_if import TrafficVariant
from reports.analysis.diagnosis.causes.heavier_requests import as_usual
from reports.analysis.diagnosis.causes.lane_span import LEAST_RISE, Cause, LaneSpan, Suspect, shift_score
from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.thresholds import FEWEST_REQUESTS
from telemetry.scan import Indexes


class CacheLoss(Struct):
    cached_share_before: float
    cached_share_during: float


def _losses(span: LaneSpan) -> Iterator[Suspect]:
    """Longer prompts would lower the cached share too, so each prompt counts for no more than its usual size."""
    prompts, cached = span.lane.prompt_tokens, span.lane.traffic.cached_tokens

    def counted(rows: Indexes) -> Indexes:
        return span.without_noisy_client(rows[~np.isnan(cached[rows])])

    def put_back(variant: TrafficVariant, part: Indexes) -> None:
        is_changed = span.changed_with(part)
        usual = before * as_usual(variant.prompt_tokens[is_changed], prompts[baseline])
        variant.cached_tokens[is_changed] = np.maximum(variant.cached_tokens[is_changed], usual)

    if len(baseline := counted(span.baseline.rows)) < FEWEST_REQUESTS:
        return
    before = float(cached[baseline].sum() / prompts[baseline].sum())
    for part, _ in span.parts():
        if len(rows := counted(part)) < FEWEST_REQUESTS:
            continue
        sizes = as_usual(prompts[rows], prompts[baseline])
        shares = np.minimum(cached[rows] / sizes, 1)
        if 1 - cached[rows].sum() / sizes.sum() >= LEAST_RISE * (1 - before):
            yield Suspect(
                code=FindingCode.CACHE_LOSS,
                facts=CacheLoss(before, float(cached[rows].sum() / prompts[rows].sum())),
                score=shift_score(-cached[baseline] / prompts[baseline], -shares),
                put_back=functools.partial(put_back, part=part),
                columns="sum(cached_tokens) / sum(prompt_tokens) AS cached_share, median(ttft_ms) AS ttft_ms",
            )


def _needs(context: CheckContext) -> Need | None:
    is_known = not np.isnan(context.traffic.cached_tokens).all() or context.has("samples", "prefix_hits_total NOT NULL")
    return None if is_known else Need.CACHED_TOKENS


CAUSE = Cause(FindingCode.CACHE_LOSS, _losses, _needs)
