"""More requests came, from many clients."""

import functools
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from perfmodel.what_if import TrafficVariant
from reports.analysis.diagnosis.causes.lane_span import LEAST_RISE, Cause, LaneSpan, Suspect, count_score
from reports.analysis.diagnosis.codes import FindingCode
from telemetry.service.requests import UNNAMED


class Surge(Struct):
    requests_per_s_before: float
    requests_per_s_during: float  # that were sent, or would have been to a server that kept up
    clients: int | None


def _surges(span: LaneSpan) -> Iterator[Suspect]:
    traffic, baseline = span.lane.traffic, span.baseline
    is_counted = np.isin(baseline.rows, span.without_noisy_client(baseline.rows))
    baseline_demand = np.where(is_counted, span.demand(baseline.rows), 0)
    before = float(baseline_demand.sum())
    for part, length_s in span.parts():
        rows, around = span.without_noisy_client(part), traffic.open_in(span.from_s, span.from_s + length_s)
        # Each failure may have brought another try.
        tries = int((traffic.is_failed[around] & (traffic.end_s[around] <= span.from_s + length_s)).sum())
        during = float(span.demand(rows).sum()) - tries
        if not before or (rise := during / length_s / (before / baseline.length_s)) < LEAST_RISE:
            continue
        bins, count = span.baseline_bins(length_s)
        sums, clients = np.bincount(bins, baseline_demand, count), np.setdiff1d(traffic.client[rows], UNNAMED)
        yield Suspect(
            code=FindingCode.TRAFFIC_SURGE,
            facts=Surge(before / baseline.length_s, during / length_s, len(clients) or None),
            score=count_score(before, during, length_s / baseline.length_s, sums.var(ddof=1) / sums.mean()),
            put_back=functools.partial(TrafficVariant.thin, among=span.changed_with(part), kept_share=1 / rise),
            columns="count(*) AS requests, count(DISTINCT visitor) AS clients, median(latency_ms) AS latency_ms",
        )


CAUSE = Cause(FindingCode.TRAFFIC_SURGE, _surges)
