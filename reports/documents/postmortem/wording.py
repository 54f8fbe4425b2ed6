"""What there is to say of one finding. Each type of facts has its own function, in the `*_words` modules."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.findings import Finding
from reports.charts.panels import Panel
from reports.documents.postmortem.flags import Option, flag
from reports.words import span
from telemetry.results import Burst
from telemetry.signals import Signal


@dataclass(kw_only=True)
class Wording:
    title: str  # a clause, such as "nothing was served for 33 s"
    reason: str = ""  # the clause that follows "because", if that differs from the title
    observed: str
    inferred: str | None = None
    remedy: str
    panel: Panel | Signal  # shown unless the incident has a better chart


@dataclass
class WordingContext:
    """What the words for a finding may draw on, besides its facts."""

    finding: Finding
    is_fpga: bool
    clock: Callable[[float], str]
    heaviest_burst: Burst | None
    program: str | None

    def flag(self, option: Option) -> str:
        return flag(option, self.program)

    @property
    def subject(self) -> str:
        return self.finding.subject or ""

    @property
    def lasting(self) -> str:
        return span(self.finding.duration_s)


@functools.singledispatch
def words_for(facts: object, context: WordingContext) -> Wording:
    raise NotImplementedError(f"{type(facts).__name__} has no words")


def times(factor: float) -> str:
    return f"{factor:,.0f} times" if factor >= 10 else f"{factor:.1f} times".replace(".0 ", " ")


def code_name(code: FindingCode) -> str:
    return code.replace("_", " ").capitalize().replace("Kv", "KV").replace("Gpu", "GPU")
