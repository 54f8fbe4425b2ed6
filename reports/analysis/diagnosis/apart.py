"""What sets the requests of a chosen span apart from the rest of their run.

Its delay is shared among causes as an incident's is. Its work is compared too, and each replica, client and kind, by
its share of the requests, its failures and its latency. A difference is told only if it is large, and beyond chance.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from reports.analysis.diagnosis.attribution import Attribution, Share
from reports.analysis.diagnosis.causes.heavier_requests import Size
from reports.analysis.diagnosis.causes.lane_span import LEAST_RISE, LaneSpan, count_score, shift_score
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.lanes import Measure
from reports.analysis.diagnosis.thresholds import FEWEST_REQUESTS
from reports.analysis.diagnosis.traffic import Traffic
from telemetry.scan import Floats, Indexes, Mask, mean, median, threshold_for
from telemetry.service.requests import UNNAMED

FEWEST_COMPARED = 10  # requests, in the span and outside it
_MOST_GROUPS = 20  # only the busiest are compared
_LEAST_SHARE_MOVED = 0.1
_LEAST_FAILED_RISE = 0.03
_OVER_THE_OTHERS = 1.5  # a factor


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


_OF_ALL = (*Size, Trait.CACHED, Trait.FAILED, Trait.LATENCY)


@dataclass
class Change:
    before: float
    during: float
    score: float

    @property
    def ratio(self) -> float:
        return self.during / self.before if self.before else math.inf


@dataclass
class Difference:
    trait: Trait | Size
    change: Change  # from the rest to the span
    grouping: Grouping | None = None
    name: str = ""


@dataclass
class SpanDifferences:
    differences: list[Difference]  # the surest first
    unknown: list[Grouping | Size]  # what the requests do not say
    causes: list[Share]  # of its delay, the largest first


def span_differences(context: CheckContext, start_s: float, end_s: float) -> SpanDifferences | None:
    """None if the span, or the rest, has too few requests."""
    traffic = context.traffic
    is_inside = (traffic.sent_s >= start_s) & (traffic.sent_s < end_s)
    inside, rest = np.flatnonzero(is_inside), np.flatnonzero(~is_inside)
    if min(len(inside), len(rest)) < FEWEST_COMPARED:
        return None
    found = [Difference(Trait.RATE, _rate_change(traffic, inside, rest, start_s, end_s))]
    found += (Difference(trait, change) for trait in _OF_ALL if (change := _change(traffic, trait, rest, inside)))
    found = [one for one in found if one.trait is Trait.FAILED or not 1 / LEAST_RISE < one.change.ratio < LEAST_RISE]
    found += (one for grouping in Grouping for one in _of_groups(traffic, grouping, inside, rest))
    least_score = threshold_for(len(Grouping) + len(Size))
    found = sorted((one for one in found if one.change.score >= least_score), key=lambda one: -one.change.score)
    unknown: list[Grouping | Size] = [grouping for grouping in Grouping if not traffic.names[grouping]]
    if np.isnan(traffic.prompt_tokens).all() and np.isnan(traffic.request_bytes).all():
        unknown.append(Size.PROMPT_TOKENS)
    spans = (LaneSpan(context, lane, start_s, end_s, (), looks_far=True) for lane in context.lanes)
    attributions = (Attribution(span, Measure.REPLY, None) for span in spans if len(span.rows) >= FEWEST_COMPARED)
    shares = (share for one in attributions if one.delay >= math.log(_OVER_THE_OTHERS) for share in one.causes)
    causes = sorted((one for one in shares if one.suspect.score >= least_score), key=lambda one: -one.share)
    return SpanDifferences(found, unknown, causes)


def _rate_change(traffic: Traffic, inside: Indexes, rest: Indexes, start_s: float, end_s: float) -> Change:
    whole_s = max(traffic.sent_s[-1] - traffic.sent_s[0], 2)
    length_s = float(np.clip(min(end_s, traffic.sent_s[-1]) - max(start_s, traffic.sent_s[0]), 1, whole_s - 1))
    counts = np.bincount(((traffic.sent_s[rest] - traffic.sent_s[0]) // min(length_s, whole_s / 8)).astype(np.intp))
    dispersion = counts[counts > 0].var() / counts[counts > 0].mean()
    score = count_score(len(rest), len(inside), length_s / (whole_s - length_s), dispersion)
    return Change(len(rest) * traffic.stride / (whole_s - length_s), len(inside) * traffic.stride / length_s, score)


def _change(traffic: Traffic, trait: Trait | Size, rest: Indexes, inside: Indexes) -> Change | None:
    """In a figure that each request has. None if too few have it, or if it is a share of failures that hardly rose."""
    if trait is Trait.FAILED:
        failed = _share_change(traffic.is_failed[rest], traffic.is_failed[inside])
        return failed if failed.during >= failed.before + _LEAST_FAILED_RISE else None
    before, during = (own[~np.isnan(own)] for own in (_figures(traffic, trait, rows) for rows in (rest, inside)))
    if min(len(before), len(during)) < FEWEST_REQUESTS:
        return None
    logs, middle = (np.log1p(before), np.log1p(during)), median if trait is Trait.LATENCY else mean
    return Change(middle(before), middle(during), max(shift_score(*logs), shift_score(-logs[0], -logs[1])))


def _figures(traffic: Traffic, trait: Trait | Size, rows: Indexes) -> Floats:
    if trait is Trait.LATENCY:
        return np.where(traffic.is_ok[rows] | traffic.is_silent[rows], traffic.latency_ms[rows], math.nan)
    if trait is Trait.CACHED:
        return traffic.cached_tokens[rows] / np.maximum(traffic.prompt_tokens[rows], 1)
    return np.where(traffic.is_ok[rows], getattr(traffic, trait)[rows], math.nan)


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
        if min(map(len, (*own, *others))) < FEWEST_REQUESTS:
            continue
        failed = _change(traffic, Trait.FAILED, *own)
        if failed and failed.during >= _OVER_THE_OTHERS * traffic.is_failed[others[1]].mean():
            yield Difference(Trait.FAILED, failed, grouping, names[label])
        latency, others_latency = (_change(traffic, Trait.LATENCY, *side) for side in (own, others))
        if latency and others_latency and latency.ratio >= _OVER_THE_OTHERS * max(others_latency.ratio, 1):
            yield Difference(Trait.LATENCY, latency, grouping, names[label])


def _clumping(is_own: Mask) -> float:
    """How many requests in a row are worth one independent request, since a client sends its own in runs."""
    share, switches = float(is_own.mean()), int((is_own[1:] != is_own[:-1]).sum())
    return max(1.0, 4 * len(is_own) * share * (1 - share) / switches - 1) if switches else 1.0


def _share_change(before: Mask, during: Mask, variance_inflation: float = 1) -> Change:
    def log_likelihood(flags: Mask) -> float:
        return sum(count * math.log(count / len(flags)) for count in (flags.sum(), (~flags).sum()) if count)

    score = log_likelihood(before) + log_likelihood(during) - log_likelihood(np.concatenate((before, during)))
    return Change(float(before.mean()), float(during.mean()), score / variance_inflation)
