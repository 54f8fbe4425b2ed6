"""Whether a canary's round shows that its replica has gone wrong, by what that replica answered when it was well."""

from collections import Counter
from collections.abc import Sequence

from reports.analysis.check.counts import Stratum, chance_of_so_few
from reports.analysis.check.verdict import BROKEN, is_nonsense
from telemetry.records import Flaw, Probe

_BY_CHANCE = 0.0002  # there are hundreds of rounds in a day
_FEWEST_NONSENSE = 2
_REMEMBERED = 200  # the first so many of each question, so that a slow decay does not become the usual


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
        """A round that is not alarming is learnt from."""
        judged = [probe for probe in probes if probe.is_right is not None and not probe.is_twin]
        asked, right = Counter(p.question for p in judged), Counter(p.question for p in judged if p.is_right)
        strata = [Stratum(asked[name], right[name], self._asked[name], self._right[name]) for name in asked]
        is_alarming = (
            any(probe.flaw is Flaw.FOREIGN_TEXT for probe in probes)
            or sum(map(is_nonsense, probes)) >= _FEWEST_NONSENSE
            or 2 * sum(probe.outcome in BROKEN for probe in judged) > max(len(judged), _FEWEST_NONSENSE)
            or any(chance_of_so_few(part) < _BY_CHANCE for part in (strata, *([stratum] for stratum in strata)))
        )
        for name in (name for name in asked if not is_alarming and self._asked[name] < _REMEMBERED):
            self._asked[name] += asked[name]
            self._right[name] += right[name]
        return is_alarming
