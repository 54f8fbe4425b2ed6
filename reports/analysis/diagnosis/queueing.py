"""Whether the requests of a slow span were queueing, by their own waits."""

from collections import Counter

import numpy as np

from reports.analysis.diagnosis.causes.case import Case
from reports.analysis.diagnosis.checks.backlog import FEWEST_FOR_A_QUEUE, LoadFrom, Saturation
from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.findings import Finding
from telemetry.scan import Indexes, median
from telemetry.service.requests import UNNAMED
from telemetry.sql import WAITED_MS, quote

_FEWEST_WAITING = 2
_CULPRIT_SHARE, _BURST_SHARE = 0.5, 0.25


def queue_in(case: Case) -> Finding | None:
    context, traffic, slow = case.context, case.context.traffic, case.slow
    if not slow or len(slow.rows) < FEWEST_FOR_A_QUEUE:
        return None
    before = case.contrast.before[traffic.is_ok[case.contrast.before]]
    usual_ms, wait_ms = (
        median(np.fmin(traffic.ttft_ms[rows], traffic.latency_ms[rows])) for rows in (before, slow.rows)
    )
    waiting = len(slow.rows) * traffic.stride / (slow.end_s - slow.start_s) * wait_ms / 1000  # Little's law
    # A server that is slower in itself makes each wait longer by as much, with no queue at all.
    slower = case.speed.factor if case.speed and case.is_slower_at_equal_load else 1
    if not wait_ms >= context.limits.slow_factor * slower * usual_ms or waiting < _FEWEST_WAITING:
        return None
    load_from, burst = (
        _load_from(case, traffic.sent_in(slow.start_s, slow.last_sent_s)),
        context.figures.peaks.heaviest_burst,
    )
    facts = Saturation(
        requests=len(slow.rows) * traffic.stride,
        usual_wait_ms=usual_ms,
        wait_ms=wait_ms,
        load_from=load_from,
        heaviest_burst_was_the_cause=bool(load_from and load_from.burst_share >= _BURST_SHARE) if burst else None,
    )
    columns = f"count(*) AS sent, median({WAITED_MS}) AS wait_ms, mode({context.sender}) AS busiest"
    culprit = load_from.visitor if load_from and load_from.share >= _CULPRIT_SHARE else None
    return case.finding(FindingCode.SATURATION, facts, columns, culprit)


def _load_from(case: Case, rows: Indexes) -> LoadFrom | None:
    traffic, burst = case.context.traffic, case.context.figures.peaks.heaviest_burst
    counts = Counter(traffic.clients[client] for client in traffic.client[rows] if client != UNNAMED)
    if not counts:
        return None
    busiest, total = min(counts, key=lambda name: (-counts[name], name)), counts.total()
    context = case.context
    bursting = burst and context.db.remembered(
        f"SELECT {context.sender} FROM {context.scope.requests} WHERE visitor = {quote(burst.visitor)} LIMIT 1"
    )
    return LoadFrom(busiest, counts[busiest] / total, len(counts), counts[bursting[0][0]] / total if bursting else 0)
