"""A span in which users suffered."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from reports.analysis.diagnosis.codes import HarmKind
from reports.analysis.diagnosis.findings import Finding
from reports.analysis.diagnosis.lanes import Excess, LaneModel
from telemetry.scan import Indexes, median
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
    finding: Finding | None = None  # what it is in itself. Several harms may share one


@dataclass(kw_only=True, eq=False)
class SlowHarm(Harm):
    lane: LaneModel
    rows: Indexes  # of its lane: every request that was served in it, on its replica if it has one
    last_sent_s: float
    felt: Excess  # by which users felt it most
    is_patchy: bool  # a few requests were very slow, and the rest were not

    @property
    def lead_in_s(self) -> float:
        """What held its first requests up was sent before them, and outlasted the time that they usually take."""
        traffic, usual_s = self.lane.traffic, median(self.lane.usual_reply_s[self.rows])
        rows = traffic.open_in(self.start_s + usual_s, self.start_s + usual_s)
        return max(
            float(traffic.sent_s[rows].min(initial=self.start_s)), self.start_s - (self.last_sent_s - self.start_s) / 5
        )

    @property
    def factor(self) -> float:
        return self.felt.factor(self.rows)


def widest_slow_harm(harms: Iterable[Harm]) -> SlowHarm | None:
    """The one that delayed the most requests."""
    slow = (harm for harm in harms if isinstance(harm, SlowHarm))
    return max(slow, key=lambda harm: len(harm.delayed), default=None)
