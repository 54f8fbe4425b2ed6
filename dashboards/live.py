"""A run as it happens, from its batches.

Each second has a tally of counts and HdrHistograms over all workers. A tally that leaves the last 30 s is added to one
for all earlier time, so memory stays flat however long the run. Percentiles here are good to 1%; reports are exact.
"""

import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Sequence

import msgspec
from hdrh.histogram import HdrHistogram

from telemetry.generator_health import BUSY_CPU_SHARE, GeneratorHealth
from telemetry.metrics import LATENCY, TIMINGS, Timing
from telemetry.records import ALERT_CODES, FAILURES, Batch, EventCode, Outcome, Request, Run, Sample, Tick, Trimmed
from telemetry.results import Verdict
from telemetry.scrape.counters import MEAN_GAP_S, growth, is_reading
from telemetry.signals import OUTPUT_TOKENS
from telemetry.slo import Slo
from telemetry.units import DAY_S, Quotient, pooled

LIVE_WINDOW_S = 30
PERCENTS = (50, 95, 99)
# The timings that an SLO can name, with the whole reply's last.
LIVE_TIMINGS = sorted((timing for timing in TIMINGS if timing.slo_name), key=lambda timing: timing is LATENCY)
_HIGHEST_US = DAY_S * 10**6
_SIGNIFICANT_DIGITS = 2
_SHORTEST_RATE_SPAN_S = 0.2


def _histogram() -> HdrHistogram:
    histogram = HdrHistogram(1, _HIGHEST_US, _SIGNIFICANT_DIGITS)
    # The library's encoder points back at its histogram. That cycle would keep each second's until a full collection.
    histogram.encoder.histogram = weakref.proxy(histogram)
    return histogram


class Tally:
    def __init__(self) -> None:
        self.outcomes: Counter[Outcome] = Counter()
        self.output_tokens = 0
        self._histograms = {timing.key: _histogram() for timing in LIVE_TIMINGS}
        self._health = GeneratorHealth()
        self._ticks: Counter[str] = Counter()  # by worker
        self._busy_ticks: Counter[str] = Counter()
        self._slo_samples: Counter[str] = Counter()  # by the SLO's text
        self._slo_misses: Counter[str] = Counter()

    def count_tick(self, tick: Tick) -> None:
        self._ticks[tick.worker] += 1
        self._busy_ticks[tick.worker] += tick.cpu_share > BUSY_CPU_SHARE
        self.output_tokens += tick.output_tokens

    def count_request(self, request: Request, slos: Sequence[Slo]) -> None:
        self.outcomes[request.outcome] += 1
        self._health.count(request)
        for timing in LIVE_TIMINGS if request.outcome == Outcome.OK else ():
            if (value_ms := timing.of_request(request)) is not None:
                # Clamped, because a value out of range would be dropped without a word.
                self._histograms[timing.key].record_value(min(max(0, round(value_ms * 1000)), _HIGHEST_US))
        for slo in slos:
            if (is_missed := slo.is_missed_by(request)) is not None:
                self._slo_samples[slo.text] += 1
                self._slo_misses[slo.text] += is_missed

    def add(self, other: "Tally") -> None:
        self.outcomes.update(other.outcomes)
        self.output_tokens += other.output_tokens
        self._health.add_requests_of(other._health)
        self._ticks.update(other._ticks)
        self._busy_ticks.update(other._busy_ticks)
        self._slo_samples.update(other._slo_samples)
        self._slo_misses.update(other._slo_misses)
        for key, histogram in other._histograms.items():
            if histogram.get_total_count():
                self._histograms[key].add(histogram)

    @property
    def failed(self) -> int:
        return sum(self.outcomes[outcome] for outcome in FAILURES)

    @property
    def health(self) -> GeneratorHealth:
        busy_ticks, ticks = max(((self._busy_ticks[name], self._ticks[name]) for name in self._ticks), default=(0, 0))
        return msgspec.structs.replace(self._health, ticks=ticks, busy_ticks=busy_ticks)

    def percentiles_ms(self, timing: Timing) -> list[float | None]:
        histogram = self._histograms[timing.key]
        found = histogram.get_percentile_to_value_dict(list(PERCENTS)) if histogram.get_total_count() else {}
        return [found[percent] / 1000 if percent in found else None for percent in PERCENTS]

    def slo_verdict(self, slo: Slo) -> Verdict:
        """So far, without the requests still open."""
        if not (samples := self._slo_samples[slo.text]) or self.health.limits():
            return Verdict.UNKNOWN
        return Verdict.PASS if slo.is_met_with(self._slo_misses[slo.text], samples) else Verdict.FAIL


class LiveReplica:
    """One scraped URL, which may be a host's."""

    def __init__(self, sample: Sample) -> None:
        self.latest = sample
        self.output_tokens = 0.0
        self._is_replica = False
        self._last_reading: Sample | None = None
        self._recent: deque[Quotient] = deque(maxlen=LIVE_WINDOW_S)  # for each sample, tokens over seconds

    def add(self, sample: Sample) -> None:
        self.latest, earlier, step = sample, self._last_reading, Quotient(0, 0)
        self._is_replica |= sample.healthy is not None or is_reading(sample)
        if is_reading(sample):
            self._last_reading = sample
            if earlier and (tokens := growth(OUTPUT_TOKENS, earlier, sample, MEAN_GAP_S)) is not None:
                step = Quotient(tokens, sample.ts - earlier.ts)
        self.output_tokens += step.part
        self._recent.append(step)

    @property
    def is_up(self) -> bool | None:
        """By its health check, or with none by its metrics. None for a host."""
        if not self._is_replica:
            return None
        return is_reading(self.latest) if self.latest.healthy is None else self.latest.healthy

    @property
    def recent_tokens_per_s(self) -> float | None:
        return pooled(self._recent)


class LiveStats:
    def __init__(self, slos: Sequence[Slo] = ()) -> None:
        self.slos = slos
        self.run: Run | None = None
        self.now_s = 0.0
        self.proxied: set[str] = set()
        self.alerts: dict[str | None, str] = {}  # the code of each one's latest event, by its number
        self._replicas: dict[str, LiveReplica] = {}
        self._open: set[str] = set()
        self._seconds: defaultdict[int, Tally] = defaultdict(Tally)
        self._earlier = Tally()

    def add(self, batch: Batch) -> None:
        self.run = batch.run or self.run
        if batch.trimmed:
            self._skip_to(batch.trimmed, has_requests=batch.run is not None)
        self._open.update(request.request_id for request in batch.opened)
        self._open.difference_update(request.request_id for request in batch.requests)
        ends_s = (request.sent_at + (request.latency_ms or 0) / 1000 for request in batch.requests[-1:])
        self.now_s = max(self.now_s, *ends_s, *(t.ts for t in batch.ticks), *(s.ts for s in batch.samples), 0)
        for sample in batch.samples:
            self._replicas.setdefault(sample.replica, LiveReplica(sample)).add(sample)
        self.proxied.update(event.subject or "" for event in batch.events if event.code == EventCode.PROXIED_SCRAPE)
        self.alerts |= {event.subject: event.code for event in batch.events if event.code in ALERT_CODES}
        if not (batch.requests or batch.ticks):
            return
        second = int(self.now_s)
        for old in [old for old in self._seconds if old <= second - LIVE_WINDOW_S]:
            self._earlier.add(self._seconds.pop(old))
        tally = self._seconds[second]
        for tick in batch.ticks:
            tally.count_tick(tick)
        for request in batch.requests:
            tally.count_request(request, self.slos)
        if not batch.ticks:  # the recorder has none, so its tokens count when their request ends
            tally.output_tokens += sum(request.output_tokens or 0 for request in batch.requests)

    def _skip_to(self, trimmed: Trimmed, has_requests: bool) -> None:
        self.proxied |= trimmed.proxied
        if has_requests:
            self._seconds.clear()
            self._open, self._earlier = set(trimmed.open_request_ids), Tally()
            self._earlier.outcomes.update(trimmed.outcomes)
            self._earlier.output_tokens = trimmed.output_tokens

    @property
    def replicas(self) -> dict[str, LiveReplica]:
        """Without the URLs that proved to be a proxy."""
        return {name: replica for name, replica in self._replicas.items() if name not in self.proxied}

    @property
    def in_flight(self) -> int:
        return len(self._open)

    @property
    def elapsed_s(self) -> float:
        return max(0.0, self.now_s - (self.run.started_at or self.now_s)) if self.run else 0.0

    def tallies(self) -> tuple[Tally, Tally]:
        """The last 30 s, and the whole run."""
        recent, whole = Tally(), Tally()
        for second, tally in self._seconds.items():
            (recent if second > int(self.now_s) - LIVE_WINDOW_S else whole).add(tally)
        whole.add(self._earlier)
        whole.add(recent)
        return recent, whole

    def per_s(self, amount: float, recent: bool) -> float | None:
        span_s = min(self.elapsed_s, LIVE_WINDOW_S - 1 + self.now_s % 1) if recent else self.elapsed_s
        return amount / span_s if span_s > _SHORTEST_RATE_SPAN_S else None
