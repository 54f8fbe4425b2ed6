"""Fits the performance model to the requests of one lane, and measures each request against it.

Each measure is an `Excess`, the log of the time that a request took over the time that was expected:

- `speed` expects what the model gives for the very load that the request met. It shows a slower server, and not a
  busier one. `lateness` is the same for the first token, and `against_peers` compares replicas.
- The `felt` measures expect what such a request usually takes. They show any delay, whatever its reason.
"""

import functools
import math
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from msgspec.structs import replace

from perfmodel.observed import Observed
from perfmodel.observed_fit import JITTER_S, Readings, fit_observed
from reports.analysis.diagnosis.thresholds import FEWEST_TO_COMPARE, FEWEST_TO_LEARN
from reports.analysis.diagnosis.traffic import Traffic
from reports.analysis.diagnosis.usual import LOG_2, of_neighbours, running_median, usual_crowding, usual_level
from telemetry.scan import Floats, Indexes, Mask, deviation, median, variance_inflation
from telemetry.service.patience import long_prompt_tokens
from telemetry.service.requests import UNNAMED
from telemetry.service.spells import Lane

MODEL_ERROR_FACTOR = 2  # a model of a real server errs by nearly this
_LEAST_DEVIATION = 0.25  # real machines wander this much, however steady a short run looks
_CLIPPED_DEVIATIONS = 2.5
_LASTING_NEIGHBOURS = 8  # requests. A slower spell of more than these is kept out of what is usual
_MOST_DOUBT_SHARE = 0.25  # of a time, that may be our generator's own delay
_AT_ONCE_MS = 50  # headers that often come sooner do not wait for the first token
_BYTES_A_PROMPT_TOKEN = 4
_NOMINAL_TOKENS = 100  # the size that is assumed where no request gives one
_ENVELOPE_SHARES = (0, 0.5, 0.8, 0.9, 0.95)  # of the smallest reply
_MOST_UNEQUAL = math.log(3)  # a replica that is slower still than another is slow, not just a smaller machine
_NORMAL_SHARE_OF_EXCESS = 0.4  # a replica with less of the worst one's excess counts as normal


class Measure(StrEnum):
    REPLY = "reply"  # the whole reply, for its size
    FIRST_TOKEN = "first_token"
    ANY_REPLY = "any_reply"  # the whole reply, whatever its prompt
    PACE = "pace"  # the time for each token, or for each kilobyte of a logged stream
    COMPUTE = "compute"  # the server's own time for the job


@dataclass(eq=False)
class Excess:
    """For every request, the log of what it took over what was expected. NaN where that says nothing."""

    measure: Measure
    seen_s: Floats
    logs: Floats

    @functools.cached_property
    def deviation(self) -> float:
        """The noise in the logs. It is taken from each request to the next, so that an incident does not widen it."""
        return float(np.fmax(deviation(np.diff(self.logs[~np.isnan(self.logs)])) / math.sqrt(2), _LEAST_DEVIATION))

    @functools.cached_property
    def variance_inflation(self) -> float:
        known = self.logs[~np.isnan(self.logs)]
        baseline = known[np.abs(running_median(known)) < LOG_2]
        return variance_inflation(self._clipped(baseline - median(baseline)), self.deviation)

    def _clipped(self, logs: Floats) -> Floats:
        return np.clip(logs, -_CLIPPED_DEVIATIONS * self.deviation, _CLIPPED_DEVIATIONS * self.deviation)

    def scores(self, rows: Indexes) -> Floats:
        """Each request's log likelihood of a doubling over no change, clipped so that no outlier counts for much."""
        return self._clipped(self.logs[rows] - LOG_2 / 2) * LOG_2 / self.deviation**2

    def factor(self, rows: Indexes) -> float:
        return math.exp(median(self.logs[rows]))

    def has_crept(self, early: Indexes, late: Indexes) -> bool:
        """Whether the early requests' excess was under half of the late ones'."""
        return self.factor(early) ** 2 < self.factor(late)

    @functools.cached_property
    def deviations(self) -> Floats:
        return self.logs / self.deviation

    def known(self, rows: Indexes) -> Indexes:
        return rows[~np.isnan(self.logs[rows])]

    @functools.cached_property
    def added_s(self) -> Floats:
        added_s: Floats = self.seen_s * (1 - np.exp(-self.logs))
        return added_s


class LaneModel:
    """Its rows are those of its own `traffic`: the requests that reached a server, after any from earlier times."""

    def __init__(self, service: Lane, traffic: Traffic, places: Indexes, is_fpga: bool, is_closed_load: bool) -> None:
        self.service, self.traffic, self.is_fpga, self.is_closed_load = service, traffic, is_fpga, is_closed_load
        self.rows, self._places = np.flatnonzero(~traffic.is_earlier), places
        self.prompt_tokens = _filled(traffic.prompt_tokens, traffic.request_bytes, _BYTES_A_PROMPT_TOKEN)
        cached = _cached_tokens(traffic, self.prompt_tokens)
        self.long_tokens = long_prompt_tokens(median((self.prompt_tokens - cached)[traffic.is_ok]))
        self.is_early_header = _are_early_headers(traffic, self.prompt_tokens)
        self.observed = self._observed(cached)
        self.fit = fit_observed(self.observed)
        self._judge_speed()
        self._judge_feel()

    def _observed(self, cached: Floats) -> Observed:
        traffic = self.traffic
        sent_s, first_s = traffic.sent_s - traffic.sent_s[0], traffic.first_ms / 1000
        end_s = sent_s + traffic.latency_ms / 1000
        admitted_s = np.maximum(sent_s, end_s - np.where(traffic.is_ok, traffic.infer_ms, 0) / 1000)
        unread = self.prompt_tokens - cached
        return Observed(
            sent_s=sent_s,
            admitted_s=np.where(self.is_fpga and not np.isnan(traffic.infer_ms).all(), admitted_s, math.nan),
            first_s=np.where(self.is_early_header | self.is_fpga, math.nan, sent_s + first_s),
            # Headers that come at once show how long the request took to get there and back.
            end_s=end_s - np.where(self.is_early_header, first_s, 0),
            unread_tokens=unread,
            cached_tokens=cached,
            output_tokens=_output_tokens(traffic),
            replica=traffic.replica,
            is_long=unread >= self.long_tokens,
            is_whole=traffic.is_ok,
            is_timed=is_timed(traffic),
            stride=traffic.stride,
        )

    def _judge_speed(self) -> None:
        observed, traffic, is_header = self.observed, self.traffic, self.is_early_header
        readings = Readings.of(observed, self.fit.work)
        first, rest = readings.log_ratios(self.fit.costs_s)
        rest = np.where(observed.output_tokens > 1, rest, np.fmax(rest, first))
        # A label from 0 to 3 for how each reply's size is known: in tokens or in bytes, and streamed or whole.
        units = 2 * np.isnan(traffic.output_tokens) + np.isnan(traffic.first_ms)
        self.levels = self._levels(rest, units)
        if np.isfinite(observed.admitted_s).any():
            measure = Measure.COMPUTE
        elif 2 * np.isfinite(first).sum() > observed.is_timed.sum():
            measure = Measure.PACE
        else:
            measure = Measure.REPLY
        self.speed = Excess(measure, readings.rest_s, rest - self.levels)
        self.slowness = self._smoothed(self.speed.logs)

        # A wait leaps when the last seat is taken, so only a request that surely had one says how late it was.
        first[observed.open_ahead() * traffic.stride >= self.fit.fewest_seats] = math.nan
        first_s = np.where(is_header & observed.is_timed, traffic.first_ms / 1000, readings.first_s)
        first = np.where(is_header, np.log(first_s + JITTER_S), first)
        first -= self._levels(first, 2 * units + is_header) + np.where(is_header, 0, np.fmax(self.slowness, 0))
        self.lateness = Excess(Measure.FIRST_TOKEN, first_s, first)  # past what a slower server accounts for
        self.late_s = self._smoothed(self.lateness.added_s)

    def _levels(self, logs: Floats, units: Indexes) -> Floats:
        """For each request, the usual log of its replica among the requests whose sizes have the same unit."""
        levels = np.zeros(len(logs))
        for alike in grouped(units, np.arange(len(logs))):
            parts, whole = grouped(self.traffic.replica, alike), usual_level(logs[alike])
            own = [usual_level(logs[at]) if np.isfinite(logs[at]).sum() >= FEWEST_TO_LEARN else whole for at in parts]
            for rows, level in zip(parts, own, strict=True):
                levels[rows] = min(own) if level - min(own) > _MOST_UNEQUAL else level
        return levels

    def _smoothed(self, values: Floats) -> Floats:
        """For each request, the median of the known values around it on its replica."""
        found = np.zeros(len(values))
        for rows in self.observed.by_replica:
            found[rows] = of_neighbours(values[rows], 0)
        return found

    def _judge_feel(self) -> None:
        traffic, work, observed = self.traffic, self.fit.work, self.observed
        self.prefill_s, self.decode_s = (
            phase.own @ self.fit.costs_s * np.exp(self.levels) for phase in (work.prefill, work.decode)
        )
        self._workloads, usual_prefill_s = grouped(traffic.workload, self.rows), self.prefill_s.copy()
        self._is_at_usual_speed = np.ones(len(traffic), bool)
        for rows in self._workloads:
            usual_prefill_s[rows] = median(self.prefill_s[rows])
            self._is_at_usual_speed[rows] = running_median(self.slowness[rows], _LASTING_NEIGHBOURS) < LOG_2 / 2
        latency_s, first_s = traffic.latency_ms / 1000, observed.first_s - observed.sent_s
        self.reply, self.usual_reply_s = self._felt(Measure.REPLY, latency_s, self.prefill_s + self.decode_s)
        self.any_reply, self.usual_any_s = self._felt(Measure.ANY_REPLY, latency_s, usual_prefill_s + self.decode_s)
        self.first_token, self.usual_first_s = self._felt(Measure.FIRST_TOKEN, first_s, usual_prefill_s)
        self.decode_share = self.decode_s / (usual_prefill_s + self.decode_s)

    def _felt(self, measure: Measure, seen_s: Floats, alone_s: Floats) -> tuple[Excess, Floats]:
        """The excess over each request's usual time, and that time: what it takes alone, slowed by the usual load."""
        logs = np.where(self.observed.is_timed, np.log((seen_s + JITTER_S) / (alone_s + JITTER_S)), math.nan)
        crowding = np.full(len(logs), math.nan)
        for rows in self._workloads:
            if np.isfinite(logs[rows]).sum() >= FEWEST_TO_LEARN:
                normal = np.where(self._is_at_usual_speed[rows], logs[rows], math.nan)
                own = normal if np.isfinite(normal).sum() >= FEWEST_TO_LEARN else logs[rows] - self.slowness[rows]
                crowding[rows] = usual_crowding(self.traffic.sent_s[rows], own, is_ramped=self.is_closed_load)
        return Excess(measure, seen_s, logs - crowding), (alone_s + JITTER_S) * np.exp(np.nan_to_num(crowding))

    @functools.cached_property
    def against_peers(self) -> Excess:
        """Its speed over the other replicas' at the time, which leaves out what they share, such as a busy host."""
        logs, sent_s = np.full(len(self.traffic), math.nan), self.traffic.sent_s
        known = self.speed.known(np.flatnonzero(self.traffic.replica != UNNAMED))
        for rows in grouped(self.traffic.replica, known):
            if len(others := np.setdiff1d(known, rows)):
                peers = np.interp(sent_s[rows], sent_s[others], running_median(self.speed.logs[others]))
                logs[rows] = self.speed.logs[rows] - peers
        return Excess(self.speed.measure, self.speed.seen_s, logs)

    @property
    def felt(self) -> list[Excess]:
        """The second measure expects the usual prompt, so only it shows a lost cache or longer prompts."""
        return [self.reply, self.first_token if self.speed.measure is Measure.PACE else self.any_reply]

    def has_prompt_sizes(self, rows: Indexes) -> bool:
        return self.is_fpga or _are_mostly_known(self.traffic.prompt_tokens, self.traffic.request_bytes, rows)

    def has_reply_sizes(self, rows: Indexes) -> bool:
        return _are_mostly_known(self.traffic.output_tokens, self.traffic.body_bytes, rows[self.traffic.is_ok[rows]])

    def has_cached_tokens(self, rows: Indexes) -> bool:
        return bool(np.isfinite(self.traffic.cached_tokens[rows]).any())

    def is_sized(self, measure: Measure, rows: Indexes) -> bool:
        """Whether the sizes are known that bear on that measure."""
        has_prompts = measure is Measure.PACE or self.has_prompt_sizes(rows)
        return has_prompts and (measure is Measure.FIRST_TOKEN or self.has_reply_sizes(rows))

    def odd_replica(self, excess: Excess, rows: Indexes) -> tuple[str | None, list[str]]:
        """The one replica that was slow, if the others were seen not to be; and those others.

        A backlog is served at the usual speed and may be most of the rows, so the others must be normal at first too.
        """
        places, names = self.traffic.replica, self.traffic.replicas
        parts = [own for own in grouped(places, excess.known(rows)) if len(own) >= FEWEST_TO_COMPARE]
        logs = {names[places[own[0]]]: excess.logs[own] for own in parts if places[own[0]] != UNNAMED}
        worst = max(map(median, logs.values()), default=0)
        limit = min(_NORMAL_SHARE_OF_EXCESS * worst, LOG_2)
        normal = [name for name, own in logs.items() if median(own) < limit and median(own[: len(own) // 2]) < LOG_2]
        is_odd = worst > LOG_2 / 2 and len(normal) == len(logs) - 1 > 0
        return (max(logs, key=lambda name: median(logs[name])), normal) if is_odd else (None, [])

    def lane_of(self, row: int) -> Lane:
        place = self.traffic.replica[row]
        return replace(self.service, replica=None if place == UNNAMED else self.traffic.replicas[place])

    def in_context(self, rows: Indexes) -> Indexes:
        """The same requests, as rows of all the traffic."""
        return self._places[rows - int(self.rows[0])]


def _cached_tokens(traffic: Traffic, prompt_tokens: Floats) -> Floats:
    """A failed request that gives no count is taken to be cached like its neighbours, and a served one not at all."""
    guessed_share = np.where(traffic.is_ok, 0, of_neighbours(traffic.cached_tokens / prompt_tokens, 0))
    cached = np.where(np.isnan(traffic.cached_tokens), guessed_share * prompt_tokens, traffic.cached_tokens)
    return np.minimum(cached, prompt_tokens - 1)


def _are_early_headers(traffic: Traffic, prompt_tokens: Floats) -> Mask:
    """Which requests were timed to headers that came at once. Other servers send theirs with the first token."""
    is_header: Mask = np.isnan(traffic.ttft_ms) & ~np.isnan(traffic.first_ms)
    times_ms, tokens = traffic.first_ms[is_header], prompt_tokens[is_header]
    # Over a quarter must have come at once, even among the longest prompts.
    of_the_longest_ms = times_ms[tokens >= np.sort(tokens)[-FEWEST_TO_LEARN // 2 :].min(initial=math.inf)]
    return is_header & all(4 * (some < _AT_ONCE_MS).sum() > len(some) for some in (times_ms, of_the_longest_ms))


def is_timed(traffic: Traffic) -> Mask:
    is_in_doubt = traffic.doubt_ms > _MOST_DOUBT_SHARE * traffic.latency_ms
    return traffic.is_ok & (traffic.latency_ms >= 0) & ~(traffic.is_held | traffic.is_other_work | is_in_doubt)


def grouped(labels: Indexes, rows: Indexes) -> list[Indexes]:
    """Those rows, by their labels."""
    rows = rows[np.argsort(labels[rows], kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(labels[rows])) + 1) if len(rows) else []


def _are_mostly_known(tokens: Floats, size_bytes: Floats, rows: Indexes) -> bool:
    return bool(2 * np.isfinite(np.fmax(tokens[rows], size_bytes[rows])).sum() > len(rows))


def _filled(tokens: Floats, size_bytes: Floats, bytes_a_token: float | None = None) -> Floats:
    """A log's bytes stand in for tokens. A request with neither, such as one that failed, is like its neighbours."""
    usual = float(np.nan_to_num(median(tokens), nan=_NOMINAL_TOKENS))
    token_bytes = median(size_bytes / np.maximum(tokens, 1))
    if not token_bytes > 0:  # no request has both
        token_bytes = bytes_a_token or max(median(size_bytes), 1) / max(usual, 1)
    tokens = np.where(np.isnan(tokens), size_bytes / token_bytes, tokens)
    return np.maximum(np.where(np.isnan(tokens), of_neighbours(tokens, usual), tokens), 1)


def _output_tokens(traffic: Traffic) -> Floats:
    """Streams and whole replies are estimated separately, since a stream takes far more bytes for a token."""
    tokens, is_stream = np.where(traffic.is_ok, traffic.output_tokens, math.nan), ~np.isnan(traffic.first_ms)
    streams, wholes = (np.where(own & traffic.is_ok, traffic.body_bytes, math.nan) for own in (is_stream, ~is_stream))
    return np.where(is_stream, _filled(tokens, streams), _filled(tokens, _less_envelope(wholes, traffic.latency_ms)))


def _less_envelope(size_bytes: Floats, latency_ms: Floats) -> Floats:
    """The bytes of each reply's text. The JSON around it is given the size that makes text most nearly follow time."""
    if (is_known := (size_bytes > 0) & (latency_ms > 0)).sum() < FEWEST_TO_LEARN:
        return size_bytes
    envelopes = np.array(_ENVELOPE_SHARES) * size_bytes[is_known].min()
    misses = [np.log(latency_ms[is_known] / (size_bytes[is_known] - one)).std() for one in envelopes]
    texts: Floats = size_bytes - envelopes[np.argmin(misses)]
    return texts
