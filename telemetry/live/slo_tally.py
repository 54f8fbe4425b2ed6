"""An SLO's counts without a store. `figures/slos.py` has them as SQL, and a property test holds the two equal.

Times are kept to the three digits that are shown, so memory stays flat however long the run.
"""

import math
from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto

from telemetry.metrics import CACHED, EXPECTED_TOOL, GOODPUT_SHARE, OUTPUT_RATE, VALID_TOOL_CALLS, Share, Timing
from telemetry.records import CUT_OFF_REASONS, FAILURES, Cancellation, Outcome, Request, Task, ToolCall
from telemetry.results import SloCounts
from telemetry.slo import Slo
from telemetry.units import ratio


def rounded(value: float) -> float:
    return float(f"{value:.3g}")


def nearest_rank(values: Counter[float], percent: float) -> float | None:
    wanted = math.ceil(round(values.total() * percent / 100, 6))
    for value in sorted(values):
        if (wanted := wanted - values[value]) <= 0:
            return value
    return None


class _Sum(Enum):
    ENDED = auto()  # requests that were served or failed
    OK = auto()
    STALLED = auto()
    STALLED_UNSEEN = auto()  # those of them that this timing shows nothing of
    OVERDUE = auto()
    LACKING = auto()  # ok requests without the figure
    SHORT = auto()  # those of them that were too short to have it
    PART = auto()
    WHOLE = auto()


class SloTally:
    def __init__(self, slo: Slo, slos: Sequence[Slo]) -> None:
        """Goodput is by the timing limits among `slos`."""
        self.slo, self._slos = slo, slos
        self._sums: Counter[_Sum] = Counter()
        self._felt_ms: Counter[float] = Counter()
        self._oldest_open_ms: float | None = None

    def count(self, request: Request) -> None:
        if not self.slo.is_about(request):
            return
        sums, metric, is_ok = self._sums, self.slo.metric, request.outcome == Outcome.OK
        is_stalled = request.outcome == Outcome.CANCELLED and request.error == Cancellation.STALLED_AT_STOP
        sums[_Sum.ENDED] += is_ok or request.outcome in FAILURES
        sums[_Sum.OK] += is_ok
        sums[_Sum.STALLED] += is_stalled
        if isinstance(metric, Timing):
            self._count_timing(request, metric, is_stalled)
        elif isinstance(metric, Share):
            if (is_in_part := metric.of_request(request)) is not None:
                sums.update({_Sum.PART: is_in_part, _Sum.WHOLE: 1})
            if is_stalled and self.slo.is_of_each_request:
                self._count_overdue(request)
        elif metric is OUTPUT_RATE:
            sums.update({_Sum.PART: request.output_tokens or 0, _Sum.WHOLE: 1})
            sums[_Sum.LACKING] += is_ok and request.output_tokens is None
        elif metric is CACHED:
            sums[_Sum.LACKING] += is_ok and request.cached_tokens is None
            if request.cached_tokens is not None:
                sums.update({_Sum.PART: request.cached_tokens, _Sum.WHOLE: request.prompt_tokens or 0})
        elif is_ok:
            is_good = request.is_timed and self._is_good(request)
            sums.update({_Sum.PART: bool(is_good), _Sum.LACKING: is_good is None})

    def count_call(self, call: ToolCall, request: Request | None) -> None:
        is_about = self.slo.is_about(request) if request else not self.slo.is_narrowed
        if self.slo.metric is VALID_TOOL_CALLS and is_about and call.valid is not None:
            self._sums.update({_Sum.PART: call.valid, _Sum.WHOLE: 1})

    def count_task(self, task: Task) -> None:
        """A task does not say which model it was for, so such an SLO waits for the report."""
        is_about = self.slo.kind in (None, task.kind) and not self.slo.model
        if self.slo.metric is EXPECTED_TOOL and is_about and task.picked_expected is not None:
            self._sums.update({_Sum.PART: task.picked_expected, _Sum.WHOLE: 1})

    def add(self, other: "SloTally") -> None:
        self._sums.update(other._sums)
        self._felt_ms.update(other._felt_ms)
        self._oldest_open_ms = max(self._oldest_open_ms or 0, other._oldest_open_ms or 0) or None

    def counts(self, duration_s: float | None) -> SloCounts:
        sums, metric = self._sums, self.slo.metric
        part, whole, lacking, ended = (sums[name] for name in (_Sum.PART, _Sum.WHOLE, _Sum.LACKING, _Sum.ENDED))
        if isinstance(metric, Timing):
            return self._timing_counts()
        if metric in (VALID_TOOL_CALLS, EXPECTED_TOOL):
            return SloCounts.of_the_whole(ratio(part, whole), whole, 0)
        if isinstance(metric, Share):
            return SloCounts.of_a_share(part, whole, sums[_Sum.STALLED], self._oldest_open_ms)
        if metric is OUTPUT_RATE:
            is_known = whole and not (0 < lacking == whole)
            return SloCounts.of_the_whole(ratio(part, duration_s) if is_known else None, whole - lacking, lacking)
        if metric is CACHED:
            return SloCounts.of_the_whole(ratio(part, whole), sums[_Sum.OK] - lacking, lacking)
        if lacking or not ended:
            return SloCounts.of_the_whole(None, ended, ended if metric is GOODPUT_SHARE else 0)
        counts = SloCounts.of_the_whole(ratio(part, ended if metric is GOODPUT_SHARE else duration_s), ended, 0)
        if metric is GOODPUT_SHARE:
            counts.value_if_stalled_failed = ratio(part, ended + sums[_Sum.STALLED])
        return counts

    def _count_timing(self, request: Request, timing: Timing, is_stalled: bool) -> None:
        slo, sums = self.slo, self._sums
        if request.outcome in FAILURES:
            self._felt_ms[math.inf] += 1
        elif request.outcome == Outcome.OK:
            if not request.is_timed or (felt_ms := timing.felt_ms(request)) is None:
                is_short = request.output_tokens is not None and request.output_tokens <= 1
                sums.update({_Sum.LACKING: 1, _Sum.SHORT: is_short})
            else:  # rounding must not carry a time across the limit
                kept_ms = rounded(felt_ms)
                self._felt_ms[kept_ms if slo.allows(kept_ms) == slo.allows(felt_ms) else felt_ms] += 1
        elif request.outcome == Outcome.CANCELLED and request.error in CUT_OFF_REASONS:
            if (least_ms := timing.felt_ms(request, unfinished=True)) is not None and not slo.allows(least_ms):
                self._felt_ms[math.inf] += 1
                self._count_overdue(request)
            else:
                sums[_Sum.STALLED_UNSEEN] += is_stalled and not timing.counts_from_send

    def _count_overdue(self, request: Request) -> None:
        self._sums[_Sum.OVERDUE] += 1
        self._oldest_open_ms = max(self._oldest_open_ms or 0, request.latency_ms or 0)

    def _timing_counts(self) -> SloCounts:
        sums, felt_ms, percent = self._sums, self._felt_ms, self.slo.percent
        return SloCounts(
            value=nearest_rank(felt_ms, percent),
            value_if_stalled_failed=nearest_rank(felt_ms + Counter({math.inf: sums[_Sum.STALLED_UNSEEN]}), percent),
            samples=felt_ms.total(),
            missed=sum(count for value_ms, count in felt_ms.items() if not self.slo.allows(value_ms)),
            measured=sums[_Sum.OK] - sums[_Sum.LACKING],
            judged=felt_ms.total() + sums[_Sum.LACKING],
            unmeasured=sums[_Sum.LACKING] - sums[_Sum.SHORT],
            open_past_limit=sums[_Sum.OVERDUE],
            oldest_open_ms=self._oldest_open_ms,
        )

    def _is_good(self, request: Request) -> bool | None:
        """None if it lacks a timing that would decide."""
        is_known = True
        for slo in self._slos:
            if isinstance(timing := slo.metric, Timing) and slo.is_about(request):
                if (felt_ms := timing.felt_ms(request)) is None:
                    if timing.counts_from_send:  # a reply of one chunk rightly lacks the others
                        is_known = False
                elif not slo.allows(felt_ms):
                    return False
        return True if is_known else None
