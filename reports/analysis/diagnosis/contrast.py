"""How the work that was offered during a span differs from that of the calm time around it.

Each difference has a ratio, and a score: the log of how much likelier the data is if the difference is real. Real
traffic comes in clumps, such as an agent's turns, so each score is divided by how clumped the calm time was.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from reports.analysis.diagnosis.traffic import Traffic
from telemetry.scan import (
    Floats,
    Indexes,
    clumping,
    mean,
    threshold_for,
)
from telemetry.service.requests import UNNAMED
from telemetry.spans import join_overlapping

_LEAST_REACH_S, _MOST_REACH_S, _REACH_IN_SPANS, _FEWEST_CALM_REQUESTS = 120, 1800, 8, 100
_FEWEST_BINS, _MOST_BINS = 8, 64
_FEWEST_REQUESTS, _FEWEST_FROM_A_CLIENT = 5, 3
_LEAST_SIZE_DEVIATION = 0.1
# A queue outlasts the work that made it, so the start of a span is looked at by itself too.
_ONSET_SHARES, _SHORTEST_ONSET_S = (1, 0.5, 0.25, 0.1), 8
_LEAD_S = 2  # the work that slows a span begins just before it
LEAST_RISE = 1.3
_HEAVY_TAIL_MARGIN = 2.5  # one long session of large requests scores far more often than a bell curve says
_LEAST_CACHE_FALL, _MOST_CACHE_KEPT, _MOST_PROMPT_GROWTH = 0.15, 0.7, 2
_LEAST_CLIENT_WORK, _LEAST_SHARE_GAINED, _OVER_PRECEDENT = 0.25, 0.1, 2


class Size(StrEnum):
    PROMPT_TOKENS = "prompt_tokens"
    OUTPUT_TOKENS = "output_tokens"
    REQUEST_BYTES = "request_bytes"
    BODY_BYTES = "body_bytes"


class Change(NamedTuple):
    before: float
    during: float
    score: float

    @property
    def ratio(self) -> float:
        return self.during / self.before if self.before else math.inf


class ClientChange(NamedTuple):
    client: str
    requests: int
    share_before: float  # of the work
    share_during: float
    score: float


@dataclass
class WorkChange:
    """What rose, or for the cache fell, by enough to matter. Each is from the part of the span that shows it best."""

    rate: Change | None  # requests a second
    sizes: dict[Size, Change]
    cached_share: Change | None
    client: ClientChange | None
    rate_ratio: float  # over the whole span, whether it rose or not

    @property
    def score(self) -> float:
        changes = (self.rate, *self.sizes.values(), self.cached_share, self.client)
        return max((change.score for change in changes if change), default=0)


class Calm:
    """The time in which requests were being sent and no harm is suspected."""

    def __init__(self, traffic: Traffic, suspect: Sequence[tuple[float, float]]) -> None:
        self._traffic, self._suspect = traffic, suspect
        spans, rows = join_overlapping(suspect), traffic.sent_in(-math.inf, math.inf)
        first_s, last_s = traffic.sent_s[rows[[0, -1]]] if len(rows) else (0, 0)
        starts, ends = (
            np.array([first_s, *(end for _, end in spans)]),
            np.array([*(start for start, _ in spans), last_s]),
        )
        self._starts, self._ends = starts[ends > starts], ends[ends > starts]
        self._mean_gap_s = (last_s - first_s) / max(len(rows), 1)

    def among(self, rows: Indexes) -> "Calm":
        """For one model, so that a change in the mix of models is no change in its work."""
        return self if len(rows) == len(self._traffic) else Calm(self._traffic.among(rows), self._suspect)

    def has_more_work(self, start_s: float, end_s: float) -> bool:
        """Beyond chance among all spans of that length, against both the time around it and the whole run."""
        spans_like_it = (self._traffic.sent_s[-1] - self._traffic.sent_s[0]) / max(end_s - start_s, 1)
        least_score = _HEAVY_TAIL_MARGIN * threshold_for(spans_like_it)
        changes = (self.contrast(start_s, end_s, far).work for far in (False, True))
        return all(work is not None and work.score >= least_score for work in changes)

    def contrast(self, start_s: float, end_s: float, far: bool = False) -> "Contrast":
        """With the nearest calm time on either side, or with all of it."""
        reach_s = min(max(_LEAST_REACH_S, _REACH_IN_SPANS * (end_s - start_s)), _MOST_REACH_S)
        reach_s = math.inf if far else max(reach_s, _FEWEST_CALM_REQUESTS * self._mean_gap_s)
        start_s -= _LEAD_S
        pieces, left_s = [], reach_s
        for place in range(np.searchsorted(self._starts, start_s) - 1, -1, -1):
            to_s = min(self._ends[place], start_s)
            pieces.append((max(self._starts[place], to_s - left_s), to_s))
            if (left_s := left_s - (to_s - pieces[-1][0])) <= 1e-3:
                break
        left_s = reach_s
        for place in range(np.searchsorted(self._ends, end_s, "right"), len(self._ends)):
            from_s = max(self._starts[place], end_s)
            pieces.append((from_s, min(self._ends[place], from_s + left_s)))
            if (left_s := left_s - (pieces[-1][1] - from_s)) <= 1e-3:
                break
        return Contrast(self._traffic, start_s, end_s, sorted(pieces))


class Contrast:
    def __init__(self, traffic: Traffic, start_s: float, end_s: float, pieces: list[tuple[float, float]]) -> None:
        self.traffic, self.start_s, self.end_s, self.pieces = traffic, start_s, end_s, pieces
        self.calm_s = float(sum(to_s - from_s for from_s, to_s in pieces))
        each = [traffic.sent_in(from_s + 1e-6, to_s - 1e-6) for from_s, to_s in pieces]
        self.before: Indexes = np.concatenate([np.empty(0, np.intp), *each])
        # With the pieces laid end to end, so that the calm time can be cut into even bins.
        offsets = np.cumsum([0, *(to_s - from_s for from_s, to_s in pieces)])
        shifts = [offset - from_s for offset, (from_s, _) in zip(offsets, pieces, strict=False)]
        self._calm_clock_s = traffic.sent_s[self.before] + np.repeat(shifts, [len(rows) for rows in each])

    @functools.cached_property
    def work(self) -> WorkChange | None:
        """None if there is too little calm time to compare with."""
        if len(self.before) < 2 * _FEWEST_REQUESTS:
            return None
        whole_s = max(self.end_s - self.start_s, 1)
        lengths_s = [whole_s * share for share in _ONSET_SHARES if share == 1 or whole_s * share >= _SHORTEST_ONSET_S]
        parts = [(self.traffic.sent_in(self.start_s, self.start_s + length_s), length_s) for length_s in lengths_s]
        rates = [self.rate(*part) for part in parts]
        parts = [(rows, length_s) for rows, length_s in parts if len(rows) >= _FEWEST_REQUESTS]
        sizes = {size: _best(self._size(size, [rows for rows, _ in parts])) for size in Size}
        clients = [change for part in parts if (change := self._client(*part))]
        clients = [
            change for change in clients if not any(self._others_rose(change.client, *part) for part in parts[:2])
        ]
        return WorkChange(
            rate=_best(rates),
            sizes={size: change for size, change in sizes.items() if change},
            cached_share=max(filter(None, (self.cache(*part) for part in parts)), key=lambda c: c.score, default=None),
            client=max(clients, key=lambda change: change.score, default=None),
            rate_ratio=rates[0].ratio,
        )

    def _bins(self, length_s: float) -> tuple[Indexes, int]:
        """The bin of each calm request, and their number. They are as long as the span, if that leaves enough."""
        count = int(np.clip(self.calm_s // length_s, _FEWEST_BINS, _MOST_BINS))
        return np.minimum((self._calm_clock_s * count / self.calm_s).astype(np.intp), count - 1), count

    def _poisson_score(self, before: float, during: float, length_s: float) -> float:
        share = length_s / (length_s + self.calm_s)
        sides = ((during, share), (before, 1 - share))
        return sum(seen * math.log(seen / (part * (before + during))) for seen, part in sides if seen > 0)

    def _dispersion(self, length_s: float, weights: Floats | None = None) -> float:
        bins, count = self._bins(length_s)
        sums = np.bincount(bins, weights, count)
        sampling_error = math.sqrt(2 / (count - 1))
        return max(1.0, float(sums.var(ddof=1) / sums.mean()) / (1 + sampling_error / 2))

    def rate(self, rows: Indexes, length_s: float) -> Change:
        score = self._poisson_score(len(self.before), len(rows), length_s) / self._dispersion(length_s)
        stride = self.traffic.stride
        return Change(stride * len(self.before) / self.calm_s, stride * len(rows) / length_s, score)

    def sizes(self, size: Size, rows: Indexes) -> Floats:
        """A reply that failed or was cut off has the size that it got to, and not the one that it was to have."""
        values: Floats = getattr(self.traffic, size)[rows]
        return (
            np.where(self.traffic.is_ok[rows], values, math.nan)
            if size in (Size.OUTPUT_TOKENS, Size.BODY_BYTES)
            else values
        )

    def _size(self, size: Size, parts: list[Indexes]) -> Iterator[Change]:
        before = self.sizes(size, self.before)
        if len(before := before[~np.isnan(before)]) < _FEWEST_REQUESTS:
            return
        for rows in parts:
            during = self.sizes(size, rows)
            if len(during := during[~np.isnan(during)]) >= _FEWEST_REQUESTS:
                score = shift_score(np.log1p(before), np.log1p(during), _LEAST_SIZE_DEVIATION)
                yield Change(float(before.mean()), float(during.mean()), score)

    def cache(self, rows: Indexes, length_s: float) -> Change | None:
        """Longer prompts, or new ones, lower the share too, but leave as many tokens cached as before."""
        traffic = self.traffic
        before, during = (
            side[traffic.cached_tokens[side] + traffic.prompt_tokens[side] > 0] for side in (self.before, rows)
        )
        if min(len(before), len(during)) < _FEWEST_REQUESTS:
            return None
        cached_before, cached_during = traffic.cached_tokens[before].sum(), traffic.cached_tokens[during].sum()
        shares = [np.minimum(traffic.cached_tokens[side] / traffic.prompt_tokens[side], 1) for side in (before, during)]
        change = Change(
            float(cached_before / traffic.prompt_tokens[before].sum()),
            float(cached_during / traffic.prompt_tokens[during].sum()),
            shift_score(-shares[0], -shares[1], _LEAST_SIZE_DEVIATION),
        )
        kept = max(cached_during / length_s * self.calm_s, cached_during / len(during) * len(before))
        is_lost = has_cache_fallen(change.before, change.during) and kept <= _MOST_CACHE_KEPT * cached_before
        growth = traffic.prompt_tokens[during].mean() / traffic.prompt_tokens[before].mean()
        return change if is_lost and growth < max(_MOST_PROMPT_GROWTH, math.sqrt(1 / max(change.ratio, 1e-3))) else None

    @functools.cached_property
    def _mean_sizes(self) -> dict[Size, float]:
        return {size: usual for size in Size if (usual := mean(self.sizes(size, self.before))) > 0}

    def _work_of(self, rows: Indexes) -> Floats:
        """In usual requests: the mean of its known sizes, each over its usual value."""
        ratios = np.array([self.sizes(size, rows) / usual for size, usual in self._mean_sizes.items()]).reshape(
            -1, len(rows)
        )
        known = (~np.isnan(ratios)).sum(axis=0)
        return np.where(known > 0, np.nansum(ratios, axis=0) / np.maximum(known, 1), 1)

    @functools.cached_property
    def _calm_work(self) -> Floats:
        return self._work_of(self.before)

    def _others_rose(self, client: str, rows: Indexes, length_s: float) -> bool:
        """If everybody else's work doubled too, one client only stands out by luck."""
        others = rows[self.traffic.client[rows] != self.traffic.clients.index(client)]
        usual = self._calm_work.sum() * length_s / self.calm_s
        return len(others) > 0 and bool(self._work_of(others).sum() > 2 * usual)

    def _client(self, rows: Indexes, length_s: float) -> ClientChange | None:
        """The client that brought most of the added work, if no client does the like in calm times."""
        traffic = self.traffic
        if not traffic.clients:
            return None
        clients, places = np.unique(traffic.client[np.concatenate((self.before, rows))], return_inverse=True)
        calm_places, places, work = places[: len(self.before)], places[len(self.before) :], self._work_of(rows)
        before, during = (
            np.bincount(calm_places, self._calm_work, len(clients)),
            np.bincount(places, work, len(clients)),
        )
        added = during - before * length_s / self.calm_s
        top, usual = int(added.argmax()), before.sum() * length_s / self.calm_s
        own = rows[places == top]
        share_before, share_during = before[top] / before.sum(), during[top] / max(during.sum(), 1e-9)
        # A log may not show how long a prompt was, but it shows how long the request held its place.
        held_share = np.nansum(traffic.latency_ms[own]) / max(np.nansum(traffic.latency_ms[rows]), 1e-9)
        is_unsized = np.isnan(traffic.prompt_tokens[own]).all() and np.isnan(traffic.request_bytes[own]).all()
        is_large = added[top] >= _LEAST_CLIENT_WORK * usual or (
            is_unsized and held_share - share_before >= _LEAST_CLIENT_WORK
        )
        if (
            clients[top] == UNNAMED
            or len(own) < _FEWEST_FROM_A_CLIENT
            or not is_large
            or added[top] < added.sum() / 2
            or max(share_during, held_share * is_unsized) - share_before < _LEAST_SHARE_GAINED
        ):
            return None
        bins, count = self._bins(length_s)
        cells, cell = np.unique(calm_places * count + bins, return_inverse=True)
        precedent = float((np.bincount(cell, self._calm_work) - before[cells // count] / count).max())
        if added[top] < _OVER_PRECEDENT * precedent:
            return None
        score = self._poisson_score(before[top], during[top], length_s) / self._dispersion(length_s, self._calm_work)
        name = traffic.clients[clients[top]]
        return ClientChange(name, len(own) * traffic.stride, float(share_before), float(share_during), score)


def has_cache_fallen(share_before: float, share_during: float) -> bool:
    return share_before - share_during >= _LEAST_CACHE_FALL and 1 - share_during >= LEAST_RISE * (1 - share_before)


def _best(changes: Iterable[Change]) -> Change | None:
    return max((change for change in changes if change.ratio >= LEAST_RISE), key=lambda c: c.score, default=None)


def shift_score(before: Floats, during: Floats, least_deviation: float) -> float:
    """For a rise in the mean."""
    spread = max(float(before.std()), least_deviation)
    variance = spread**2 * clumping(before, spread) * (1 / len(before) + 1 / len(during))
    return max(0.0, float(during.mean() - before.mean())) ** 2 / (2 * variance)
