"""Counts over some of a live run's time. They add up, so a window is the sum of its seconds."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from telemetry.generator_health import BUSY_CPU_SHARE, GeneratorHealth
from telemetry.live.slo_tally import SloTally, nearest_rank, rounded
from telemetry.metrics import LATENCY, TIMINGS, Timing
from telemetry.records import FAILURES, Outcome, Request, Tick
from telemetry.slo import Slo

PERCENTS = (50, 95, 99)
# The timings that an SLO can name, with the whole reply's last.
LIVE_TIMINGS = sorted((timing for timing in TIMINGS if timing.slo_name), key=lambda timing: timing is LATENCY)


class Tally:
    def __init__(self, slos: Sequence[Slo] = ()) -> None:
        self.outcomes: Counter[Outcome] = Counter()
        self.output_tokens = 0
        self.slos = [SloTally(slo, slos) for slo in slos]
        self._timings = {timing.key: Counter[float]() for timing in LIVE_TIMINGS}
        self._health = GeneratorHealth()
        self._ticks: Counter[str] = Counter()  # by worker
        self._busy_ticks: Counter[str] = Counter()

    def count_tick(self, tick: Tick) -> None:
        self._ticks[tick.worker] += 1
        self._busy_ticks[tick.worker] += tick.cpu_share > BUSY_CPU_SHARE
        self.output_tokens += tick.output_tokens

    def count_request(self, request: Request) -> None:
        self.outcomes[request.outcome] += 1
        self._health.count(request)
        if request.is_timed:
            for timing in LIVE_TIMINGS:
                if (value_ms := timing.of_request(request)) is not None:
                    self._timings[timing.key][rounded(value_ms)] += 1
        for slo in self.slos:
            slo.count(request)

    def add(self, other: "Tally") -> None:
        self.outcomes.update(other.outcomes)
        self.output_tokens += other.output_tokens
        self._health.add_requests_of(other._health)
        self._ticks.update(other._ticks)
        self._busy_ticks.update(other._busy_ticks)
        for own, others in zip(self.slos, other.slos, strict=False):
            own.add(others)
        for key, values in other._timings.items():
            self._timings[key].update(values)

    @property
    def failed(self) -> int:
        return sum(self.outcomes[outcome] for outcome in FAILURES)

    @property
    def health(self) -> GeneratorHealth:
        busy_ticks, ticks = max(((self._busy_ticks[name], self._ticks[name]) for name in self._ticks), default=(0, 0))
        return msgspec.structs.replace(self._health, ticks=ticks, busy_ticks=busy_ticks)

    def percentiles_ms(self, timing: Timing) -> list[float | None]:
        return [nearest_rank(self._timings[timing.key], percent) for percent in PERCENTS]
