"""More requests came, from many clients."""

import functools
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from perfmodel.what_if import World
from reports.analysis.diagnosis.causes.case import LEAST_RISE, Case, Cause, Suspect, count_score, strongest
from reports.analysis.diagnosis.codes import FindingCode
from telemetry.service.requests import UNNAMED


class Surge(Struct):
    requests_per_s_before: float
    requests_per_s_during: float  # that were sent, or would have been to a server that kept up
    clients: int | None


def _surges(case: Case) -> Iterator[Suspect]:
    traffic, calm = case.lane.traffic, case.calm
    calm_demand = case.demand(calm.rows) * np.isin(calm.rows, case.unaccused(calm.rows))
    before = float(calm_demand.sum())
    for part, length_s in case.parts():
        rows, around = case.unaccused(part), traffic.open_in(case.from_s, case.from_s + length_s)
        # Each failure may have brought another try.
        tries = int((traffic.is_failed[around] & (traffic.end_s[around] <= case.from_s + length_s)).sum())
        during = float(case.demand(rows).sum()) - tries
        if not before or (rise := during / length_s / (before / calm.length_s)) < LEAST_RISE:
            continue
        bins, count = case.calm_bins(length_s)
        sums, clients = np.bincount(bins, calm_demand, count), np.setdiff1d(traffic.client[rows], UNNAMED)
        yield Suspect(
            code=FindingCode.TRAFFIC_SURGE,
            facts=Surge(before / calm.length_s, during / length_s, len(clients) or None),
            score=count_score(before, during, length_s / (length_s + calm.length_s), sums.var(ddof=1) / sums.mean()),
            put_back=functools.partial(World.thin, among=case.changed_with(part), kept_share=1 / rise),
            columns="count(*) AS requests, count(DISTINCT visitor) AS clients, median(latency_ms) AS latency_ms",
        )


CAUSE = Cause((FindingCode.TRAFFIC_SURGE,), lambda case: strongest(_surges(case)))
