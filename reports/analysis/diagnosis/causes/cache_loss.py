"""The cached share of prompts fell, so more of each had to be computed."""

import functools
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from perfmodel.what_if import World
from reports.analysis.diagnosis.causes.case import (
    FEWEST_REQUESTS,
    LEAST_RISE,
    Case,
    Cause,
    Suspect,
    shift_score,
    strongest,
)
from reports.analysis.diagnosis.causes.heavier_requests import as_usual
from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from telemetry.scan import Indexes


class CacheLoss(Struct):
    cached_share_before: float
    cached_share_during: float


def _losses(case: Case) -> Iterator[Suspect]:
    """Longer prompts lower the share too, so the share is of no more than the usual prompt."""
    prompts, cached = case.lane.prompt_tokens, case.lane.traffic.cached_tokens

    def counted(rows: Indexes) -> Indexes:
        return case.unaccused(rows[~np.isnan(cached[rows])])

    def put_back(world: World, part: Indexes) -> None:
        is_changed = case.changed_with(part)
        usual = before * as_usual(world.prompt_tokens[is_changed], prompts[calm])
        world.cached_tokens[is_changed] = np.maximum(world.cached_tokens[is_changed], usual)

    if len(calm := counted(case.calm.rows)) < FEWEST_REQUESTS:
        return
    before = float(cached[calm].sum() / prompts[calm].sum())
    for part, _ in case.parts():
        if len(rows := counted(part)) < FEWEST_REQUESTS:
            continue
        sizes = as_usual(prompts[rows], prompts[calm])
        shares = np.minimum(cached[rows] / sizes, 1)
        if 1 - cached[rows].sum() / sizes.sum() >= LEAST_RISE * (1 - before):
            yield Suspect(
                code=FindingCode.CACHE_LOSS,
                facts=CacheLoss(before, float(cached[rows].sum() / prompts[rows].sum())),
                score=shift_score(-cached[calm] / prompts[calm], -shares),
                put_back=functools.partial(put_back, part=part),
                columns="sum(cached_tokens) / sum(prompt_tokens) AS cached_share, median(ttft_ms) AS ttft_ms",
            )


def _needs(context: CheckContext) -> Need | None:
    is_known = not np.isnan(context.traffic.cached_tokens).all() or context.has("samples", "prefix_hits_total NOT NULL")
    return None if is_known else Need.CACHED_TOKENS


CAUSE = Cause((FindingCode.CACHE_LOSS,), lambda case: strongest(_losses(case)), _needs)
