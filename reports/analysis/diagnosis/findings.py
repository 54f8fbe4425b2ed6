"""What the steps of a diagnosis give back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Need, Reason


@dataclass
class Finding:
    code: FindingCode
    start_s: float
    end_s: float
    facts: Struct  # its type decides the words, and its fields are the JSON's `evidence`
    query: str  # SQL with which the reader can see the evidence
    subject: str | None = None  # the replica, client, host, unit or model that it is about
    spells_s: Sequence[tuple[float, float]] = ()  # the separate spans of a fault that came and went
    is_a_risk: bool = True  # False if it is told only with a harm that it may explain

    @property
    def spans_s(self) -> Sequence[tuple[float, float]]:
        return self.spells_s or [(self.start_s, self.end_s)]

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s


@dataclass
class RuledOut:
    code: FindingCode
    figures: tuple[float | None, ...] = ()  # the numbers that its words quote
    reason: Reason = Reason.NOT_SEEN


@dataclass
class NotChecked:
    code: FindingCode
    need: Need
    at_s: float | None = None  # the moment that more is needed about
    error: str | None = None


CheckResult = Finding | RuledOut | NotChecked


def ruled_out_if(has_evidence: object, code: FindingCode, need: Need, *figures: float | None) -> RuledOut | NotChecked:
    """What is said of a code wherever it was not found."""
    return RuledOut(code, figures) if has_evidence else NotChecked(code, need)


class Spanning(Protocol):
    @property
    def start_s(self) -> float: ...

    @property
    def end_s(self) -> float: ...


def overlaps(start_s: float, end_s: float, others: Iterable[Spanning], margin_s: float = 0) -> bool:
    return any(other.start_s - margin_s <= end_s and start_s <= other.end_s + margin_s for other in others)
