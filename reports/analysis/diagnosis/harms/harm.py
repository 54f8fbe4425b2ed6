"""A span in which users suffered."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from reports.analysis.diagnosis.codes import HarmKind
from reports.analysis.diagnosis.expectation import Measure
from reports.analysis.diagnosis.findings import Finding
from telemetry.scan import Indexes
from telemetry.service.spells import WHOLE, Lane, Spell


def _no_rows() -> Indexes:
    return np.empty(0, np.intp)


@dataclass(kw_only=True, eq=False)
class Harm:
    kind: HarmKind
    start_s: float
    end_s: float
    evident_s: float  # when it could first have been seen. A request sent earlier may have met it only later
    reach_s: float = 0  # what begins before this belongs with it, as the backlog of a freeze does
    service: Lane = WHOLE
    replica: str | None = None  # if it was confined to one
    failed: Indexes = field(default_factory=_no_rows)  # rows of the context's failures
    delayed: Indexes = field(default_factory=_no_rows)  # rows of its traffic
    spell: Spell | None = None  # the timeline's, which has the exact counts
    finding: Finding | None = None


class Slowness(NamedTuple):
    """What users felt: `factor` times the usual, by that measure."""

    measure: Measure
    factor: float


@dataclass(kw_only=True, eq=False)
class SlowHarm(Harm):
    last_sent_s: float
    rows: Indexes  # every request that was served in it, on its replica if it has one
    slowness: Slowness
    final_factor: float  # by the same measure, at its end
    normal_replicas: list[str]
    is_patchy: bool  # a few requests were very slow, and the rest were not


def widest_slow_harm(harms: Iterable[Harm]) -> SlowHarm | None:
    """The one that delayed the most requests."""
    slow = (harm for harm in harms if isinstance(harm, SlowHarm))
    return max(slow, key=lambda harm: len(harm.delayed), default=None)
