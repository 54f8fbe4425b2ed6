"""What sets the requests of a chosen span apart from the rest of their run.

Work is compared as it is for an incident. Each replica, client and kind is compared too, by its share of the requests,
its failures and its latency. A difference is told only if it is large, and beyond chance among all that were tried.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from reports.analysis.diagnosis.contrast import LEAST_RISE, Calm, Change, Size, shift_score
from reports.analysis.diagnosis.traffic import Traffic
from telemetry.scan import Indexes, Mask, median, threshold_for
from telemetry.service.requests import UNNAMED

FEWEST_COMPARED = 10
_FEWEST_IN_A_GROUP, _MOST_GROUPS = 5, 20
_LEAST_SHARE_MOVED, _LEAST_FAILED_RISE, _LEAST_LOG_DEVIATION = 0.1, 0.03, 0.1
_OVER_THE_OTHERS = 1.5


class Grouping(StrEnum):
    """Each is a label of the traffic."""

    REPLICA = "replica"
    CLIENT = "client"
    KIND = "kind"


class Trait(StrEnum):
    SHARE = "share"
    FAILED = "failed"
    LATENCY = "latency"
    RATE = "rate"
    CACHED = "cached"


@dataclass
class Difference:
    trait: Trait | Size
    change: Change  # from the rest to the span
    grouping: Grouping | None = None
    name: str = ""


@dataclass
class Apart:
    differences: list[Difference]  # the surest first
    unknown: list[Grouping | Size]  # what the requests do not say


def set_apart(traffic: Traffic, start_s: float, end_s: float) -> Apart | None:
    """None if the span, or the rest, has too few requests."""
    is_inside = (traffic.sent_s >= start_s) & (traffic.sent_s < end_s)
    inside, rest = np.flatnonzero(is_inside), np.flatnonzero(~is_inside)
    if min(len(inside), len(rest)) < FEWEST_COMPARED:
        return None
    found = [*_of_work(traffic, inside, rest, start_s, end_s)]
    for grouping in Grouping:
        found += _of_groups(traffic, grouping, inside, rest)
    least_score = threshold_for(len(Grouping) + len(Size))
    found = sorted((one for one in found if one.change.score >= least_score), key=lambda one: -one.change.score)
    unknown: list[Grouping | Size] = [grouping for grouping in Grouping if not traffic.names[grouping]]
    is_unsized = np.isnan(traffic.prompt_tokens).all() and np.isnan(traffic.request_bytes).all()
    return Apart(found, unknown + [Size.PROMPT_TOKENS] * bool(is_unsized))


def _of_work(traffic: Traffic, inside: Indexes, rest: Indexes, start_s: float, end_s: float) -> Iterator[Difference]:
    start_s, end_s = max(start_s, traffic.sent_s[0]), min(end_s, traffic.sent_s[-1])
    contrast = Calm(traffic, [(start_s, end_s)]).contrast(start_s, end_s, far=True)
    if len(contrast.before) >= FEWEST_COMPARED and _is_large(rate := contrast.rate(inside, max(end_s - start_s, 1))):
        yield Difference(Trait.RATE, rate)
    for size in Size:
        before, during = (known[~np.isnan(known)] for known in (contrast.sizes(size, rows) for rows in (rest, inside)))
        if min(len(before), len(during)) >= _FEWEST_IN_A_GROUP:
            logs = np.log1p(before), np.log1p(during)
            score = max(shift_score(sign * logs[0], sign * logs[1], _LEAST_LOG_DEVIATION) for sign in (1, -1))
            if _is_large(change := Change(float(before.mean()), float(during.mean()), score)):
                yield Difference(size, change)
    if len(contrast.before) >= FEWEST_COMPARED and (cached := contrast.cache(inside, max(end_s - start_s, 1))):
        yield Difference(Trait.CACHED, cached)
    if (failed := _share_change(traffic.is_failed[rest], traffic.is_failed[inside])).during >= (
        failed.before + _LEAST_FAILED_RISE
    ):
        yield Difference(Trait.FAILED, failed)
    if (latency := _latency_change(traffic, rest, inside)) and _is_large(latency):
        yield Difference(Trait.LATENCY, latency)


def _of_groups(traffic: Traffic, grouping: Grouping, inside: Indexes, rest: Indexes) -> Iterator[Difference]:
    """A group's latency or failures are told only if the others' did not rise alike."""
    labels: Indexes = getattr(traffic, grouping)
    inside, rest = (rows[labels[rows] != UNNAMED] for rows in (inside, rest))
    if len(names := traffic.names[grouping]) < 2 or min(len(inside), len(rest)) < FEWEST_COMPARED:
        return
    weights = sum(np.bincount(labels[rows], minlength=len(names)) / len(rows) for rows in (inside, rest))
    for label in np.argsort(-weights)[:_MOST_GROUPS]:
        was_own, is_own = labels[rest] == label, labels[inside] == label
        share = _share_change(was_own, is_own, _clumping(was_own))
        if abs(share.during - share.before) >= _LEAST_SHARE_MOVED:
            yield Difference(Trait.SHARE, share, grouping, names[label])
        own, others = (rest[was_own], inside[is_own]), (rest[~was_own], inside[~is_own])
        if min(map(len, (*own, *others))) < _FEWEST_IN_A_GROUP:
            continue
        failed, others_failed = (_share_change(*(traffic.is_failed[rows] for rows in side)) for side in (own, others))
        if failed.during >= max(failed.before + _LEAST_FAILED_RISE, _OVER_THE_OTHERS * others_failed.during):
            yield Difference(Trait.FAILED, failed, grouping, names[label])
        latency, others_latency = _latency_change(traffic, *own), _latency_change(traffic, *others)
        if latency and others_latency and latency.ratio >= _OVER_THE_OTHERS * max(others_latency.ratio, 1):
            yield Difference(Trait.LATENCY, latency, grouping, names[label])


def _is_large(change: Change) -> bool:
    return change.before != change.during and not 1 / LEAST_RISE < change.ratio < LEAST_RISE


def _clumping(is_own: Mask) -> float:
    """A client sends its requests in runs, each of which is one draw."""
    share, switches = float(is_own.mean()), int((is_own[1:] != is_own[:-1]).sum())
    return max(1.0, 4 * len(is_own) * share * (1 - share) / switches - 1) if switches else 1.0


def _share_change(before: Mask, during: Mask, clumping: float = 1) -> Change:
    def log_likelihood(flags: Mask) -> float:
        return sum(count * math.log(count / len(flags)) for count in (flags.sum(), (~flags).sum()) if count)

    score = log_likelihood(before) + log_likelihood(during) - log_likelihood(np.concatenate((before, during)))
    return Change(float(before.mean()), float(during.mean()), score / clumping)


def _latency_change(traffic: Traffic, rest: Indexes, inside: Indexes) -> Change | None:
    is_timed = (traffic.is_ok | traffic.is_silent) & (traffic.latency_ms > 0)
    before, during = (traffic.latency_ms[rows[is_timed[rows]]] for rows in (rest, inside))
    if min(len(before), len(during)) < _FEWEST_IN_A_GROUP:
        return None
    score = max(shift_score(sign * np.log(before), sign * np.log(during), _LEAST_LOG_DEVIATION) for sign in (1, -1))
    return Change(median(before), median(during), score)
