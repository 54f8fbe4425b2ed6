"""Whether a canary's round shows that its replica has gone wrong, by what that replica answered when it was well."""

from collections import Counter
from collections.abc import Sequence

from reports.analysis.check.counts import Stratum, chance_of_so_few
from reports.analysis.check.verdict import BROKEN, is_nonsense
from telemetry.records import Flaw, Probe

_FALSE_ALARM_CHANCE = 0.0002  # there are hundreds of rounds in a day
_FEWEST_NONSENSE = 2
_BASELINE_ANSWERS = 200  # only a question's first answers are learnt from, so that a slow decay does not become usual


class CanaryHistory:
    def __init__(self) -> None:
        self._asked, self._right = Counter[str](), Counter[str]()

    @property
    def is_empty(self) -> bool:
        return not self._asked

    def needs_more(self, probes: Sequence[Probe]) -> bool:
        """Whether anything was amiss that this model usually gets right."""
        return any(
            is_nonsense(probe)
            or probe.outcome in BROKEN
            or 2 * self._right[probe.question] >= self._asked[probe.question]
            for probe in probes
            if probe.is_right is False
        )

    def is_alarming(self, probes: Sequence[Probe]) -> bool:
        """Judges one round. Unless it is alarming, its answers join the history."""
        judged = [probe for probe in probes if probe.is_right is not None and not probe.is_twin]
        asked = Counter(probe.question for probe in judged)
        right = Counter(probe.question for probe in judged if probe.is_right)
        strata = [Stratum(asked[name], right[name], self._asked[name], self._right[name]) for name in asked]
        together_and_apart = [strata, *([stratum] for stratum in strata)]
        if (
            any(probe.flaw is Flaw.FOREIGN_TEXT for probe in probes)
            or sum(map(is_nonsense, probes)) >= _FEWEST_NONSENSE
            or 2 * sum(probe.outcome in BROKEN for probe in judged) > max(len(judged), _FEWEST_NONSENSE)
            or any(chance_of_so_few(part) < _FALSE_ALARM_CHANCE for part in together_and_apart)
        ):
            return True
        for name in asked:
            if self._asked[name] < _BASELINE_ANSWERS:
                self._asked[name] += asked[name]
                self._right[name] += right[name]
        return False
