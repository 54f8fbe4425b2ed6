"""Speculation stopped paying: the model accepted far fewer of the drafted tokens than it usually does."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, overlaps, ruled_out_if
from telemetry.scan import excursions

_MOST_STEPS = 5000
_FEWEST_DRAFTED = 200  # tokens, for a share to say anything
_USUAL_PERCENT = 90  # the percentile of acceptance that is taken as usual
# Shares of the usual. Prose is accepted half as often as code, which is no fault, and may still explain a slowdown.
_COLLAPSED_SHARE = 0.3
_FALLEN_SHARE = 0.6


class DraftCollapse(Struct):
    accepted_share_before: float
    accepted_share_during: float


def check(context: CheckContext) -> Iterator[CheckResult]:
    is_counted = "draft_tokens_total > 0 AND accepted_tokens_total NOT NULL"
    counted = f"(FROM samples WHERE {context.scope.where('samples')} AND {is_counted})"
    if not context.db.exists(f"FROM {counted}"):
        counted = f"""(SELECT sent_at AS ts, coalesce(backend, '') AS replica,
                sum(draft_tokens) OVER w AS draft_tokens_total,
                sum(accepted_tokens) OVER w AS accepted_tokens_total FROM requests
            WHERE {context.scope.where("requests")} AND draft_tokens > 0
            WINDOW w AS (PARTITION BY backend ORDER BY sent_at))"""
    spans = context.db.tuples(f"SELECT replica, epoch(max(ts) - min(ts)) FROM {counted} GROUP BY 1 ORDER BY 1")
    for replica, length_s in spans:
        yield from _of_replica(context, counted, replica, max(1, math.ceil(length_s / _MOST_STEPS)))
    yield ruled_out_if(spans, FindingCode.DRAFT_COLLAPSE, Need.DRAFT_COUNTS)


def _of_replica(context: CheckContext, counted: str, replica: str, step_s: int) -> Iterator[Finding]:
    totals = context.db.tuples(
        f"""SELECT epoch(max(ts)), max(draft_tokens_total), max(accepted_tokens_total) FROM {counted}
            WHERE replica = ? GROUP BY epoch_ms(ts) // {1000 * step_s} ORDER BY 1""",
        replica,
    )
    at_s, *counts = np.array(totals, float).T
    drafted, accepted = np.where((np.diff(counts) >= 0).all(axis=0), np.diff(counts), 0)  # not across a restart
    blocks = (np.cumsum(drafted) // _FEWEST_DRAFTED).astype(np.intp)
    sizes = np.bincount(blocks, drafted)
    if not sizes.any():
        return
    usual = float(np.percentile(np.bincount(blocks, accepted)[sizes > 0] / sizes[sizes > 0], _USUAL_PERCENT))

    def falls(to_share: float) -> Iterator[Finding]:
        for first, stop in excursions(to_share * usual * drafted - accepted, to_share * usual * _FEWEST_DRAFTED + 1):
            first += int(np.flatnonzero(drafted[first:stop])[0])
            start_s, end_s = float(at_s[first]), float(at_s[stop])
            if end_s - start_s >= context.limits.sustained_s:
                rows = f"FROM {counted} WHERE epoch(ts) BETWEEN {2 * start_s - end_s:.0f} AND {2 * end_s - start_s:.0f}"
                query = f"SELECT ts, replica, draft_tokens_total, accepted_tokens_total {rows} ORDER BY replica, ts"
                facts = DraftCollapse(usual, float(accepted[first:stop].sum() / drafted[first:stop].sum()))
                yield Finding(FindingCode.DRAFT_COLLAPSE, start_s, end_s, facts, query, replica or None)

    collapses = list(falls(_COLLAPSED_SHARE))
    yield from collapses
    lesser = (one for one in falls(_FALLEN_SHARE) if not overlaps(one.start_s, one.end_s, collapses))
    yield from (replace(one, is_a_risk=False) for one in lesser)
