"""Which level of load to try next. Pure: it sees only the steps so far."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Step = dict[str, Any]

NARROW_TO = 1.07
STILL_GROWING = 1.05  # what doubling the load must add to throughput
MOST_STEPS = 30


@dataclass
class Search:
    unit: str  # users or rate
    start: float
    cap: float
    has_slo: bool
    levels: Sequence[float] = ()
    ended_by: str | None = None

    def next_level(self, steps: Sequence[Step]) -> float | None:
        if not steps:
            return self.levels[0] if self.levels else min(self.start, self.cap)
        last = steps[-1]
        backs_off = self.has_slo and not self.levels and sum(step["sustained_errors"] for step in steps[-2:]) < 2
        if last["sustained_errors"] and not backs_off:
            return self._end("sustained errors")
        if last["verdict"] != "fail" and not last["output_tokens_per_s"]:
            return self._end("a step in which nothing came back")
        if self.levels:
            return self.levels[len(steps)] if len(steps) < len(self.levels) else self._end("the last of the steps")
        if last["generator"]["limited"] or last["generator"]["gaps"]:
            return self._end("the generator")
        if last["verdict"] == "unknown" and not last["too_short"]:
            return self._end("an SLO that could not be judged")
        if len(steps) >= MOST_STEPS:
            return self._end("too many steps")
        return self._bracket(steps) if self.has_slo else self._grow(steps)

    def _grow(self, steps: Sequence[Step]) -> float | None:
        *earlier, last = (step["output_tokens_per_s"] or 0 for step in steps)
        if steps[-1]["verdict"] == "fail" or (earlier and last < STILL_GROWING * max(earlier)):
            return self._end("throughput stopped growing")
        return self._double(steps[-1][self.unit])

    def _bracket(self, steps: Sequence[Step]) -> float | None:
        # A step too short to judge showed no failure, so the search goes on past it.
        high = min((step[self.unit] for step in steps if step["verdict"] == "fail"), default=None)
        held = [step[self.unit] for step in steps if high is None or step[self.unit] < high]
        if high is None:
            return self._double(max(held))
        if not held:
            lower = self._rounded(high / 2)
            return lower if self.start / 20 < lower < high else self._end("no level met the SLO")
        low, middle = max(held), self._rounded((max(held) * high) ** 0.5)
        if high / low > NARROW_TO and low < middle < high:
            return middle
        return low if held.count(low) < 2 else self._end("confirmed")

    def _double(self, level: float) -> float | None:
        return min(2 * level, self.cap) if level < self.cap else self._end("the cap")

    def _rounded(self, level: float) -> float:
        return round(level) if self.unit == "users" else float(f"{level:.3g}")

    def _end(self, why: str) -> float | None:
        self.ended_by = why
        return None
