"""A run as it happens, from its batches: HdrHistograms over all workers, for the last 30 s and in all."""

import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from hdrh.histogram import HdrHistogram

from telemetry import strain
from telemetry.records import FAILURES, Batch, Request, Run, Sample
from telemetry.slo import Slo

WINDOW_S = 30
METRICS = ("ttft", "tpot", "latency")
PERCENTS = (50, 95, 99)
_HIGHEST_US = 86_400 * 10**6


def _histogram() -> HdrHistogram:
    histogram = HdrHistogram(1, _HIGHEST_US, 2)  # within 1%; reports are exact
    histogram.encoder.histogram = weakref.proxy(histogram)  # a cycle, or each second's would wait for a collection
    return histogram


def tokens_between(earlier: Sample, later: Sample) -> float | None:
    """None across a failed reading or a restart."""
    if earlier.output_tokens_total is None or later.output_tokens_total is None:
        return None
    grown = later.output_tokens_total - earlier.output_tokens_total
    return grown if grown >= 0 and earlier.process_started_s == later.process_started_s else None


@dataclass
class Tally:
    histograms: dict[str, HdrHistogram] = field(default_factory=lambda: {name: _histogram() for name in METRICS})
    outcomes: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    ticks: Counter[tuple[str, bool]] = field(default_factory=Counter)  # by worker, and whether it was busy

    @property
    def failed(self) -> int:
        return sum(self.outcomes[outcome] for outcome in FAILURES)

    def add(self, other: "Tally") -> None:
        self.outcomes.update(other.outcomes)
        self.counts.update(other.counts)
        self.ticks.update(other.ticks)
        for name, histogram in other.histograms.items():
            if histogram.get_total_count():
                self.histograms[name].add(histogram)

    def percentiles_ms(self, metric: str) -> list[float | None]:
        histogram = self.histograms[metric]
        found = histogram.get_percentile_to_value_dict(list(PERCENTS)) if histogram.get_total_count() else {}
        return [found[percent] / 1000 if percent in found else None for percent in PERCENTS]

    def strain_reasons(self) -> list[str]:
        workers = ((self.ticks[name, True], self.ticks[name, False]) for name, _ in self.ticks)
        busy, idle = max(workers, default=(0, 0))
        signs = {name: self.counts[name] for name in strain.SIGNS_SQL}
        return strain.Strain(self.outcomes.total(), ticks=busy + idle, busy_ticks=busy, **signs).reasons()

    def slo_status(self, slo: Slo) -> str:
        """So far, without the requests still open."""
        if not (judged := self.counts[f"{slo.text} judged"]):
            return "unknown"
        missed = self.counts[f"{slo.text} missed"]
        met = slo.allows(missed / judged) if slo.percent is None else missed * 100 <= judged * (100 - slo.percent)
        return "unknown" if self.strain_reasons() else "pass" if met else "fail"


class LiveStats:
    def __init__(self, slos: Sequence[Slo] = ()) -> None:
        self.slos = slos
        self.run: Run | None = None
        self.now_s = 0.0
        self.replicas: dict[str, deque[Sample]] = {}
        self.replica_tokens: defaultdict[str, float] = defaultdict(float)
        self.proxied: set[str] = set()
        self._open: set[str] = set()
        self._seconds: dict[int, Tally] = {}
        self._earlier = Tally()

    def add(self, batch: Batch) -> None:
        self.run = batch.run or self.run
        self._open.update(request.request_id for request in batch.opened)
        self._open.difference_update(request.request_id for request in batch.requests)
        ends_s = (request.sent_at + (request.latency_ms or 0) / 1000 for request in batch.requests[-1:])
        self.now_s = max(self.now_s, *ends_s, *(t.ts for t in batch.ticks), *(s.ts for s in batch.samples), 0)
        for sample in batch.samples:
            samples = self.replicas.setdefault(sample.replica, deque(maxlen=WINDOW_S))
            self.replica_tokens[sample.replica] += (tokens_between(samples[-1], sample) or 0) if samples else 0
            samples.append(sample)
        self.proxied.update(event.subject or "" for event in batch.events if event.code == "proxied_scrape")
        if not (batch.requests or batch.ticks):
            return
        second = int(self.now_s)
        for old in [old for old in self._seconds if old <= second - WINDOW_S]:
            self._earlier.add(self._seconds.pop(old))
        tally = self._seconds.get(second) or self._seconds.setdefault(second, Tally())
        for tick in batch.ticks:
            tally.ticks[tick.worker, tick.cpu_share > strain.BUSY_CPU_SHARE] += 1
            tally.counts["tokens"] += tick.output_tokens
        for request in batch.requests:
            self._record(tally, request)
            tally.counts["tokens"] += 0 if batch.ticks else request.output_tokens or 0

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
            (recent if second > int(self.now_s) - WINDOW_S else whole).add(tally)
        whole.add(self._earlier)
        whole.add(recent)
        return recent, whole

    def per_s(self, amount: float, recent: bool) -> float | None:
        span_s = min(self.elapsed_s, WINDOW_S - 1 + self.now_s % 1) if recent else self.elapsed_s
        return amount / span_s if span_s > 0.2 else None

    def _record(self, tally: Tally, request: Request) -> None:
        tally.outcomes[request.outcome] += 1
        tally.counts.update(strain.signs(request))
        ok = request.outcome == "ok"
        values_ms = {"ttft": request.ttft_ms, "tpot": request.tpot_ms, "latency": request.latency_ms}
        for name, value_ms in values_ms.items():
            if ok and value_ms is not None:
                # Clamped, because a value out of range would be dropped without a word.
                tally.histograms[name].record_value(min(max(0, round(value_ms * 1000)), _HIGHEST_US))
        for slo in self.slos if ok or request.outcome in FAILURES else ():
            value_ms = values_ms.get(slo.metric)
            if slo.kind in (None, request.kind) and (not ok or value_ms is not None or slo.percent is None):
                felt_ms = (value_ms or 0) + (0 if slo.metric == "tpot" else request.wait_ms or 0)
                tally.counts[f"{slo.text} judged"] += 1
                tally.counts[f"{slo.text} missed"] += not ok or (slo.percent is not None and not slo.allows(felt_ms))
