"""Prompts or replies grew longer."""

import functools
from collections.abc import Iterator
from enum import StrEnum

import numpy as np
from msgspec import Struct

from perfmodel.what_if import TrafficVariant
from reports.analysis.diagnosis.causes.lane_span import LEAST_RISE, Cause, LaneSpan, Suspect, shift_score
from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.thresholds import FEWEST_REQUESTS
from telemetry.scan import Floats, Indexes, mean


class Size(StrEnum):
    PROMPT_TOKENS = "prompt_tokens"
    OUTPUT_TOKENS = "output_tokens"
    REQUEST_BYTES = "request_bytes"
    BODY_BYTES = "body_bytes"


class HeavierRequests(Struct):
    size: Size
    mean_before: float
    mean_during: float


def as_usual(sizes: Floats, usual: Floats) -> Floats:
    """Lowers each size to the same quantile of the usual sizes. One that is smaller already stays as it is."""
    ranks = (np.argsort(np.argsort(sizes, kind="stable")) + 0.5) / max(len(sizes), 1)
    usual_sizes: Floats = np.minimum(sizes, np.quantile(usual, ranks))
    return usual_sizes


def _grown(span: LaneSpan, is_prompt: bool) -> Iterator[Suspect]:
    lane, traffic = span.lane, span.lane.traffic
    names = (Size.PROMPT_TOKENS, Size.REQUEST_BYTES) if is_prompt else (Size.OUTPUT_TOKENS, Size.BODY_BYTES)
    tokens = lane.prompt_tokens if is_prompt else lane.observed.output_tokens

    def known(rows: Indexes) -> Indexes:
        """A reply that was cut off has the size that it got to, and not the one that it was to have."""
        is_known = np.isfinite(np.fmax(*(getattr(traffic, name)[rows] for name in names)))
        return span.without_noisy_client(rows[is_known & (is_prompt | traffic.is_ok[rows])])

    def put_back(variant: TrafficVariant, part: Indexes) -> None:
        is_changed = span.changed_with(part)
        sizes = variant.prompt_tokens if is_prompt else variant.output_tokens
        sizes[is_changed] = as_usual(sizes[is_changed], tokens[baseline])
        cached_share = lane.observed.cached_tokens[baseline].sum() / lane.prompt_tokens[baseline].sum()
        is_shortened = variant.prompt_tokens < lane.prompt_tokens[span.replayed]
        capped = np.minimum(variant.cached_tokens, cached_share * variant.prompt_tokens)
        variant.cached_tokens[is_shortened] = capped[is_shortened]

    baseline = known(span.baseline.rows)
    for part, _ in span.parts():
        is_compared = min(len(baseline), len(rows := known(part))) >= FEWEST_REQUESTS
        if is_compared and tokens[rows].mean() >= LEAST_RISE * tokens[baseline].mean():
            name = names[0] if np.isfinite(getattr(traffic, names[0])[rows]).any() else names[1]
            yield Suspect(
                code=FindingCode.HEAVIER_REQUESTS,
                facts=HeavierRequests(name, *(mean(getattr(traffic, name)[side]) for side in (baseline, rows))),
                score=shift_score(np.log(tokens[baseline]), np.log(tokens[rows])),
                put_back=functools.partial(put_back, part=part),
                columns=f"count(*) AS requests, avg({name}) AS {name}, median(latency_ms) AS latency_ms",
            )


def _needs(context: CheckContext) -> Need | None:
    is_sized = (lane.has_prompt_sizes(lane.rows) and lane.has_reply_sizes(lane.rows) for lane in context.lanes)
    return None if all(is_sized) else Need.SIZES


PROMPTS = Cause(FindingCode.HEAVIER_REQUESTS, functools.partial(_grown, is_prompt=True), _needs)
REPLIES = Cause(FindingCode.HEAVIER_REQUESTS, functools.partial(_grown, is_prompt=False), _needs)
