"""The energy that each GPU used from one reading to the next. Across a gap it is unknown."""

import statistics
from collections import defaultdict, deque

from telemetry.records import GpuSample
from telemetry.scrape.counters import gap_s

_LONGEST_FIRST_SPAN_S = 300  # what counts as a gap before the usual span between readings is known


class GpuMeter:
    def __init__(self) -> None:
        self._last: dict[tuple[str, int], tuple[GpuSample, float | None]] = {}
        self._spans_s: defaultdict[tuple[str, int], deque[float]] = defaultdict(lambda: deque(maxlen=5))

    def measure(self, sample: GpuSample, energy_total_j: float | None = None) -> GpuSample:
        """Fills in `span_s` and `energy_j`: from the GPU's own counter if it has one, and otherwise from its power."""
        key = sample.host, sample.gpu
        last, last_total_j = self._last.get(key, (sample, None))
        self._last[key] = sample, energy_total_j
        spans_s = self._spans_s[key]
        span_s = sample.ts - last.ts
        if span_s <= 0:
            return sample
        is_gap = span_s > (gap_s(statistics.median_low(spans_s)) if spans_s else _LONGEST_FIRST_SPAN_S)
        spans_s.append(span_s)
        if is_gap:
            return sample
        sample.span_s = round(span_s, 6)
        # A counter that stands still may only be refreshed seldom, as DCGM's is. It then catches up.
        if energy_total_j and last_total_j and energy_total_j >= last_total_j:
            sample.energy_j = energy_total_j - last_total_j
        elif sample.power_w is not None and last.power_w is not None:
            sample.energy_j = (sample.power_w + last.power_w) / 2 * span_s
        return sample
