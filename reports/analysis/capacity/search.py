"""Which level of load to try next. It sees only the steps so far, so it needs no clock and no server.

Given levels are simply run in turn. Otherwise the load doubles: without an SLO until throughput stops growing, and with
one until a step fails. The bracket between the last pass and the first failure is then halved until it is narrow, and
its lower edge is run once more to confirm it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from reports.analysis.capacity.results import NARROW_TO, Level, SearchEnd, Step, StepReason
from telemetry.records import LoadModel
from telemetry.results import Verdict

DEFAULT_CAPS = {LoadModel.USERS: 4096, LoadModel.RATE: 1000}
STILL_GROWING = 1.05  # what doubling the load must add to throughput
MOST_STEPS = 30
_LOWEST_SHARE_OF_START = 1 / 20  # if even this little load fails, the search stops halving it
_DRAINING_SHARE_OF_LEVEL = 1 / 4


@dataclass
class Drain:
    """Load that is held, unmeasured, until no more than so many requests are in flight."""

    level: float
    until_in_flight: float


@dataclass
class Search:
    unit: LoadModel
    start: Level
    cap: Level
    has_slo: bool
    levels: Sequence[Level] = ()

    def next_level(self, steps: Sequence[Step]) -> Level | SearchEnd:
        if not steps:
            return self.levels[0] if self.levels else min(self.start, self.cap)
        last = steps[-1]
        if last.reason is StepReason.HUNG:  # a lower level would only hang too
            return SearchEnd.HUNG
        # A search for an SLO may try a lower level after sustained errors, but not twice in a row.
        backs_off = self.has_slo and not self.levels and sum(step.sustained_errors for step in steps[-2:]) < 2
        if last.sustained_errors and not backs_off:
            return SearchEnd.SUSTAINED_ERRORS
        if last.verdict is not Verdict.FAIL and not last.throughput:
            return SearchEnd.NO_OUTPUT
        if self.levels:
            return self.levels[len(steps)] if len(steps) < len(self.levels) else SearchEnd.LAST_STEP
        if not last.is_trusted:
            return SearchEnd.GENERATOR
        if last.verdict is Verdict.UNKNOWN and not last.too_short:
            return SearchEnd.SLO_UNKNOWN
        if len(steps) >= MOST_STEPS:
            return SearchEnd.TOO_MANY_STEPS
        return self._bracket(steps) if self.has_slo else self._grow(steps)

    def drain_before(self, level: Level, steps: Sequence[Step]) -> Drain | None:
        """An open-load step that was overloaded leaves a queue, which would fail the lower step after it."""
        if self.unit is LoadModel.RATE and steps and steps[-1].verdict is Verdict.FAIL and level < steps[-1].level:
            usual = max((step.mean_in_flight or 0 for step in steps if step.verdict is Verdict.PASS), default=0)
            return Drain(level * _DRAINING_SHARE_OF_LEVEL, usual + 1)
        return None

    def _grow(self, steps: Sequence[Step]) -> Level | SearchEnd:
        *earlier, last = steps
        best = max((step.throughput for step in earlier), default=0)
        if last.verdict is Verdict.FAIL or last.throughput < STILL_GROWING * best:
            return SearchEnd.THROUGHPUT_LEVELLED
        return self._double(last.level)

    def _bracket(self, steps: Sequence[Step]) -> Level | SearchEnd:
        # A step too short to judge showed no failure, so the search goes on past it.
        high = min((step.level for step in steps if step.verdict is Verdict.FAIL), default=None)
        held = [step.level for step in steps if high is None or step.level < high]
        if high is None:
            return self._double(max(held))
        if not held:
            lower = self._rounded(high / 2)
            return lower if self.start * _LOWEST_SHARE_OF_START < lower < high else SearchEnd.NO_LEVEL_PASSED
        low = max(held)
        middle = self._rounded(math.sqrt(low * high))
        if high / low > NARROW_TO and low < middle < high:
            return middle
        return low if held.count(low) < 2 else SearchEnd.CONFIRMED

    def _double(self, level: Level) -> Level | SearchEnd:
        return min(2 * level, self.cap) if level < self.cap else SearchEnd.CAP

    def _rounded(self, level: float) -> Level:
        return round(level) if self.unit is LoadModel.USERS else float(f"{level:.3g}")
