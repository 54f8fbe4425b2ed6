"""One client brought far more work than the others' leads one to expect."""

import math
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from perfmodel.what_if import World
from reports.analysis.diagnosis.causes.case import REAL_SCORE, Case, Cause, Suspect, count_score, strongest
from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from telemetry.scan import Floats, Indexes, median
from telemetry.service.requests import UNNAMED
from telemetry.sql import quote

_LEAST_ADDED_SHARE = 0.25  # of all the work


class NoisyClient(Struct):
    requests: int
    share_before: float  # of the work, as far as its size is known
    share_during: float


def _suspect(case: Case) -> Suspect | None:
    found = strongest(suspect for part in case.parts() for suspect in _in_part(case, *part))
    if found and found.subject and found.score >= REAL_SCORE:
        case.accused.add(case.lane.traffic.clients.index(found.subject))
    return found


def _work(case: Case, rows: Indexes) -> Floats:
    """The seconds that each would take alone. A log may not show a prompt, but it shows how long that took to read.

    A request that failed may have been sent again, and is then the same work.
    """
    lane, traffic = case.lane, case.lane.traffic
    is_unsized = np.isnan(np.fmax(traffic.prompt_tokens[rows], traffic.request_bytes[rows]))
    read_s = lane.fit.work.prefill.seen_s[rows]
    prefill_s = lane.prefill_s[rows] * np.where(is_unsized & traffic.is_ok[rows], read_s / max(median(read_s), 1e-3), 1)
    return (prefill_s + lane.decode_s[rows]) * case.demand(rows) * ~case.is_another_try[rows]


def _in_part(case: Case, rows: Indexes, length_s: float) -> Iterator[Suspect]:
    lane, traffic, calm = case.lane, case.lane.traffic, case.calm
    clients, places = np.unique(traffic.client[np.concatenate((calm.rows, rows))], return_inverse=True)
    calm_places, places = np.split(places, [len(calm.rows)])
    calm_work, work = _work(case, calm.rows), _work(case, rows)
    before, during = np.bincount(calm_places, calm_work, len(clients)), np.bincount(places, work, len(clients))
    time_ratio = length_s / calm.length_s
    top = int((during - before * time_ratio).argmax())
    if clients[top] == UNNAMED or len(clients) == 1 or not during.any():
        return
    # If everybody's work grew, one client stands out only by luck.
    growth = max(1, (during.sum() - during[top]) / max((before.sum() - before[top]) * time_ratio, 1e-9))
    bins, count = case.calm_bins(length_s)
    _, cell = np.unique(calm_places * count + bins, return_inverse=True)
    clump_s = (np.square(np.bincount(cell, calm_work)).sum() - np.square(before).sum() / count) / before.sum()
    clump_s = max(clump_s, float(calm_work.mean()))
    # A client that is new is expected to be like the usual one.
    usual_s = max(before[top], before.sum() / len(np.unique(calm_places)) / 2)
    score = count_score(usual_s / clump_s, during[top] / growth / clump_s, time_ratio / (1 + time_ratio), 1)
    # It was chosen among all the clients, and it is no cause by itself unless the others' work is small beside its own.
    score -= math.log(len(clients))
    added_share = (during[top] - before[top] * time_ratio * growth) / during.sum()
    score = score if added_share >= _LEAST_ADDED_SHARE else min(score, REAL_SCORE / 2)
    name, own = traffic.clients[clients[top]], rows[places == top]
    unread = lane.observed.unread_tokens[rows] * case.demand(rows)
    has_evicted = unread[places == top].sum() > lane.observed.unread_tokens[calm.rows].sum() * time_ratio
    brings = [FindingCode.CACHE_LOSS] if has_evicted else []
    is_unsized = bool(not lane.has_prompt_sizes(own) and score >= 2 * REAL_SCORE)
    brings += [FindingCode.SLOWDOWN, FindingCode.NETWORK_DELAY] * is_unsized

    def put_back(world: World) -> None:
        is_own = traffic.client[case.replayed] == clients[top]
        kept_share = before[top] * time_ratio * growth / during[top]
        world.thin(is_own, kept_share)

    if score > 0:
        is_that_client = f"{case.context.sender} = {quote(name)}"
        yield Suspect(
            code=FindingCode.NOISY_CLIENT,
            subject=name,
            facts=NoisyClient(len(own), float(before[top] / before.sum()), float(during[top] / during.sum())),
            score=score,
            put_back=put_back,
            columns=f"{is_that_client} AS is_that_client, count(*) AS requests, median(latency_ms) AS latency_ms",
            brings=tuple(brings),
            is_unsized=is_unsized,
        )


def _needs(context: CheckContext) -> Need | None:
    return None if len(context.traffic.clients) > 1 else Need.CLIENTS


CAUSE = Cause((FindingCode.NOISY_CLIENT,), _suspect, _needs)
