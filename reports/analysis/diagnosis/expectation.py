"""What each request should have cost on this server, by each measure of time.

There are two expectations. The usual one allows for a request's size, its replica and the time of day, so a request
that exceeds it was slow for its user. The one at equal load allows for the requests that it shared the replica with
instead, so a request that exceeds that too met a slower server, and not merely a busier one. Where there are
several replicas, each is also set against the others at the same moment.

Levels and noise are learnt twice: roughly from all requests, and then again without those that looked slow.
"""

import itertools
import math
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

from reports.analysis.diagnosis.cost_model import fit_cost
from reports.analysis.diagnosis.traffic import Traffic
from telemetry.scan import Floats, Indexes, Mask, climbs, clumping, deviation, median
from telemetry.service.requests import UNNAMED

FEWEST_TO_LEARN = 15
DOUBLE = math.log(2)  # the fault that scores are tuned to
_LEAST_DEVIATION = 0.25  # real machines wander this much, however steady a short run looks
_CLIPPED_DEVIATIONS = 2.5
_SUSPECT_SCORE = 8.0
_JITTER_MS = 10  # added to both sides of a ratio, so that 3 ms against 1 ms is no threefold
_MOST_DOUBT_SHARE = 0.25  # of a time, that may be our generator's own delay
_AT_ONCE_MS = 50
_NEAREST_PEERS = 7
_MOST_PREFILLING = 4  # any more that have no first token are taken to be queued
_MOST_WORKLOADS = 32
_USUAL_LOAD_PERCENT = 95
_TIME_BLOCKS, _OPENING_SHARE, _FEWEST_IN_OPENING = 24, 0.2, 10
_OPENING_FASTER, _OPENING_FAR_FASTER, _OPENING_AS_BUSY = math.log(1.25), math.log(4), 0.7
_RHYTHM_BLOCK_S, _RHYTHM_REACH_BLOCKS = 900, 8  # the time of day is the two hours on either side
_MOST_UNEQUAL = math.log(3)  # a replica that is slower still than another is slow, not just a smaller machine


class Measure(StrEnum):
    REPLY = "reply"  # the whole reply, for its size
    FIRST_TOKEN = "first_token"  # for the uncached part of its prompt
    ANY_FIRST_TOKEN = "any_first_token"  # whatever its prompt: a lost cache or longer prompts show only here
    ANY_REPLY = "any_reply"  # the same, where first tokens cannot be seen
    PACE = "pace"  # the time for each token, or for each kilobyte of a logged stream
    COMPUTE = "compute"  # the server's own time for the job


ANY_PROMPT = (Measure.ANY_FIRST_TOKEN, Measure.ANY_REPLY)
FIRST_TOKENS = (Measure.FIRST_TOKEN, Measure.ANY_FIRST_TOKEN)


@dataclass
class Excess:
    """For every request, the log of what it took over what was expected."""

    logs: Floats
    deviation: float = _LEAST_DEVIATION
    clumping: float = 1.0
    by_service: dict[int, "Excess"] = field(default_factory=dict)  # the same logs, with each model's own noise

    def scores(self, rows: Indexes) -> Floats:
        """For a doubling against no change, as if the requests were independent. No one request counts for much."""
        most = _CLIPPED_DEVIATIONS * self.deviation
        return np.clip(self.logs[rows] - DOUBLE / 2, -most, most) * DOUBLE / self.deviation**2

    def factor(self, rows: Indexes) -> float:
        return math.exp(median(self.logs[rows]))

    def known(self, rows: Indexes) -> Indexes:
        return rows[~np.isnan(self.logs[rows])]


@dataclass
class Expectation:
    measure: Measure
    observed_ms: Floats
    usual: Excess
    at_equal_load: Excess
    against_peers: Excess | None  # None with fewer than two replicas
    is_sized_row: Mask  # whether all that makes a request large is known, and allowed for

    def is_sized(self, rows: Indexes) -> bool:
        known = self.usual.known(rows)
        return bool(2 * self.is_sized_row[known].sum() > len(known))

    def expected_ms(self, excess: Excess, rows: Indexes) -> Floats:
        jitter_ms = _jitter_ms(self.measure)
        return np.maximum(0, (self.observed_ms[rows] + jitter_ms) / np.exp(excess.logs[rows]) - jitter_ms)


@dataclass
class _Inputs:
    observed_ms: Floats
    sizes: list[Floats]
    load: Floats
    prefilling: Floats | None = None  # other requests' prompts, which slow it more than their replies do


def _jitter_ms(measure: Measure) -> float:
    return 0.1 if measure in (Measure.PACE, Measure.COMPUTE) else _JITTER_MS


def learn(traffic: Traffic) -> dict[Measure, Expectation]:
    """Only the measures for which there is enough to learn from."""
    is_in_doubt = traffic.doubt_ms > _MOST_DOUBT_SHARE * traffic.latency_ms
    is_timed = traffic.is_ok & ~(traffic.is_held | traffic.is_other_work | is_in_doubt)
    found = {}
    for measure, inputs in _inputs(traffic).items():
        usable = is_timed & (inputs.observed_ms >= 0)
        if usable.sum() >= FEWEST_TO_LEARN and (expectation := _learn(traffic, measure, inputs, usable)):
            found[measure] = expectation
    return found


def _inputs(traffic: Traffic) -> dict[Measure, _Inputs]:
    first_s = traffic.sent_s + traffic.first_ms / 1000
    whole, wait, stream = (traffic.sent_s, traffic.end_s), (traffic.sent_s, first_s), (first_s, traffic.end_s)
    in_flight, ahead = traffic.sharing(whole, whole), traffic.sharing(wait, whole)
    streaming, prefilling = traffic.sharing(stream, stream), np.minimum(traffic.sharing(stream, wait), _MOST_PREFILLING)
    uncached = np.maximum(0, traffic.prompt_tokens - np.nan_to_num(traffic.cached_tokens))
    prompt = np.where(np.isnan(uncached), traffic.request_bytes, uncached)
    output = np.where(np.isnan(traffic.output_tokens), traffic.body_bytes, traffic.output_tokens)
    # Some servers send their headers at once. A logged stream's time then includes its wait, and is no pace.
    per_kilobyte_ms = (traffic.latency_ms - traffic.first_ms) * 1000 / np.maximum(traffic.body_bytes, 1)
    services = range(len(traffic.names["service"]))
    has_waited = np.array([median(traffic.first_ms[traffic.service == own]) > _AT_ONCE_MS for own in services], bool)
    has_waited = has_waited[traffic.service]
    pace_ms = np.where(has_waited, per_kilobyte_ms, math.nan) if traffic.lacks_token_times else traffic.tpot_ms
    inputs = {
        Measure.REPLY: _Inputs(traffic.latency_ms, [prompt, output], in_flight),
        Measure.FIRST_TOKEN: _Inputs(traffic.first_ms, [prompt], ahead),
        Measure.ANY_FIRST_TOKEN: _Inputs(traffic.first_ms, [], ahead),
        Measure.PACE: _Inputs(np.where(np.isnan(traffic.first_ms), math.nan, pace_ms), [], streaming, prefilling),
        Measure.COMPUTE: _Inputs(traffic.infer_ms, [output], in_flight),
    }
    if not (is_unseen := has_waited | np.isnan(prompt)).all():
        inputs[Measure.ANY_REPLY] = _Inputs(np.where(is_unseen, math.nan, traffic.latency_ms), [output], in_flight)
    return inputs


def _learn(traffic: Traffic, measure: Measure, inputs: _Inputs, usable: Mask) -> Expectation | None:
    usual, at_equal_load = np.full(len(traffic), math.nan), np.full(len(traffic), math.nan)
    is_sized = np.zeros(len(traffic), bool)
    loads = [np.nan_to_num(load) for load in (inputs.load, inputs.prefilling) if load is not None]
    is_calm, load = usable.copy(), loads[0]
    counts = np.bincount(traffic.workload[usable])
    for workload in np.argsort(-counts, kind="stable")[:_MOST_WORKLOADS]:
        own = usable & (traffic.workload == workload)
        sizes = [size for size in inputs.sizes if np.isnan(size[own]).sum() * 10 <= own.sum()]
        rows = np.flatnonzero(own & ~np.isnan(sum(sizes, np.zeros(len(traffic)))))
        if len(rows) < FEWEST_TO_LEARN:
            continue
        times = inputs.observed_ms[rows] + _jitter_ms(measure)
        model = fit_cost(times, [size[rows] for size in sizes], [one[rows] for one in loads], traffic.replica[rows])
        logs, may_queue = np.log(times / model.for_size), measure is not Measure.PACE
        own_loads = np.column_stack(loads)[rows]
        fit = _Workload(traffic.sent_s[rows], traffic.replica[rows], logs, own_loads, model.slopes, may_queue)
        is_calm[rows] = calm = fit.calm()
        usual[rows], at_equal_load[rows] = fit.usual(calm), fit.at_equal_load(calm)
        if measure in FIRST_TOKENS:
            # A wait leaps when the last slot is taken, so only a request that met little load says how fast it was.
            at_equal_load[rows[load[rows] > np.median(load[rows][calm]) + 1]] = math.nan
        is_sized[rows] = measure not in ANY_PROMPT and len(sizes) == len(inputs.sizes)
    if np.isnan(usual).all():
        return None
    has_peers = len(traffic.replicas) > 1 and measure in (Measure.REPLY, Measure.PACE)
    against_peers = _against_peers(traffic, at_equal_load, is_calm) if has_peers else None
    excesses = _excess(traffic, usual, is_calm), _excess(traffic, at_equal_load, is_calm)
    return Expectation(measure, inputs.observed_ms, *excesses, against_peers, is_sized)


def _against_peers(traffic: Traffic, logs: Floats, is_calm: Mask) -> Excess:
    """Less the median of the nearest requests on other replicas, which takes out whatever noise they all share."""
    against, is_known = np.full(len(logs), math.nan), ~np.isnan(logs) & (traffic.replica != UNNAMED)
    for service, replica in itertools.product(range(len(traffic.names["service"])), range(len(traffic.replicas))):
        is_peer = is_known & (traffic.service == service)
        own, others = (np.flatnonzero(is_peer & ((traffic.replica == replica) == side)) for side in (True, False))
        if len(others) >= _NEAREST_PEERS:
            firsts = np.clip(np.searchsorted(others, own) - _NEAREST_PEERS // 2, 0, len(others) - _NEAREST_PEERS)
            against[own] = logs[own] - np.median(logs[others[firsts[:, None] + np.arange(_NEAREST_PEERS)]], axis=1)
    # While one replica is slow its peers look fast against it, so their requests are no sample of the noise either.
    suspects_near = np.convolve(is_known & ~is_calm, np.ones(_NEAREST_PEERS), "same")
    is_all_calm = is_calm & (suspects_near == 0)
    return _excess(traffic, against, is_all_calm if is_all_calm.sum() >= FEWEST_TO_LEARN else is_calm)


def _excess(traffic: Traffic, logs: Floats, is_calm: Mask) -> Excess:
    excess, services = _with_noise(logs, is_calm), range(len(traffic.names["service"]))
    if len(services) > 1:
        excess.by_service = {place: _with_noise(logs, is_calm & (traffic.service == place)) for place in services}
    return excess


def _with_noise(logs: Floats, is_calm: Mask) -> Excess:
    calm = logs[is_calm & ~np.isnan(logs)]
    if not len(calm):
        return Excess(logs)
    spread = max(deviation(calm), _LEAST_DEVIATION)
    most = _CLIPPED_DEVIATIONS * spread
    return Excess(logs, spread, clumping(np.clip(calm, -most, most), spread))


@dataclass
class _Workload:
    """Requests that are alike but for their size. `logs` is what they took, with their size allowed for."""

    sent_s: Floats
    replica: Indexes
    logs: Floats
    loads: Floats  # a column for each
    slopes: Floats
    may_queue: bool

    def calm(self) -> Mask:
        everyone, is_calm = np.ones(len(self.logs), bool), np.ones(len(self.logs), bool)
        for logs in (self.usual(everyone), self.at_equal_load(everyone)):
            excess = Excess(logs, max(deviation(np.diff(logs)) / math.sqrt(2), _LEAST_DEVIATION))
            for lane in self._lanes():
                for climb in climbs(excess.scores(lane), _SUSPECT_SCORE):
                    is_calm[lane[slice(*climb)]] = False
        return is_calm if is_calm.sum() >= FEWEST_TO_LEARN else everyone

    def usual(self, is_calm: Mask) -> Floats:
        logs = self._levelled(self.logs, is_calm, load_allowed_for=False)
        return logs - self._rhythm(logs)

    def at_equal_load(self, is_calm: Mask) -> Floats:
        # Past the loads that calm times show, the worst is assumed: that requests only take turns.
        most = np.percentile(self.loads[is_calm], _USUAL_LOAD_PERCENT, axis=0) if self.may_queue else math.inf
        known = np.minimum(self.loads, most)
        crowding = np.log1p(known @ self.slopes) + np.log((1 + self.loads[:, 0]) / (1 + known[:, 0]))
        return self._levelled(self.logs - crowding, is_calm, load_allowed_for=True)

    def _lanes(self) -> list[Indexes]:
        return [np.flatnonzero(self.replica == replica) for replica in np.unique(self.replica)]

    def _levelled(self, logs: Floats, is_calm: Mask, load_allowed_for: bool) -> Floats:
        """Less each replica's own level."""
        levels = np.full(len(logs), self._level(np.flatnonzero(is_calm), logs, load_allowed_for))
        for lane in self._lanes():
            if len(calm := lane[is_calm[lane]]) >= _FEWEST_IN_OPENING:
                levels[lane] = self._level(calm, logs, load_allowed_for)
        fastest = float(levels.min())
        return logs - (np.where(levels - fastest > _MOST_UNEQUAL, fastest, levels) if load_allowed_for else levels)

    def _level(self, rows: Indexes, logs: Floats, load_allowed_for: bool) -> float:
        """The median by time, since an overload brings most of the requests.

        A fault may last for most of a run, so a faster opening is taken instead, unless it was only less busy.
        """
        elapsed = (self.sent_s[rows] - self.sent_s[rows[0]]) / max(self.sent_s[rows[-1]] - self.sent_s[rows[0]], 1e-9)
        blocks = np.split(logs[rows], np.searchsorted(elapsed, np.arange(1, _TIME_BLOCKS) / _TIME_BLOCKS))
        level = float(np.median([np.median(block) for block in blocks if len(block)]))
        opening = logs[rows[elapsed < _OPENING_SHARE]]
        if len(opening) < _FEWEST_IN_OPENING:
            return level
        gain = level - float(np.median(opening))
        is_comparable = load_allowed_for or len(opening) >= _OPENING_AS_BUSY * _OPENING_SHARE * len(rows)
        least_gain = _OPENING_FASTER + 3 * deviation(opening) / math.sqrt(len(opening))
        return level - gain if gain >= (least_gain if is_comparable else _OPENING_FAR_FASTER) else level

    def _rhythm(self, logs: Floats) -> Floats:
        """The level at each request's time of day. A busy afternoon may be up to twice as slow, and still usual."""
        block = ((self.sent_s - self.sent_s[0]) // _RHYTHM_BLOCK_S).astype(np.intp)
        if block[-1] < 2 * _RHYTHM_REACH_BLOCKS:
            return np.zeros(len(logs))
        numbers, firsts = np.unique(block, return_index=True)
        levels = np.array([np.median(part) for part in np.split(logs, firsts[1:])])
        near = [np.median(levels[np.abs(numbers - number) <= _RHYTHM_REACH_BLOCKS]) for number in numbers]
        return np.asarray(np.interp(block, numbers, np.clip(near, -DOUBLE, DOUBLE)))
