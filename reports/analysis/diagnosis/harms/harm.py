"""A span in which users suffered."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct

from reports.analysis.diagnosis.codes import HarmKind
from reports.analysis.diagnosis.findings import Finding
from reports.analysis.diagnosis.lanes import Excess, LaneModel
from telemetry.scan import Indexes, median
from telemetry.service.spells import Lane, Spell


def _no_rows() -> Indexes:
    return np.empty(0, np.intp)


@dataclass(eq=False)
class Harm:
    kind: HarmKind
    service: Lane
    replica: str | None  # if it was confined to one
    start_s: float
    end_s: float
    finding: Finding | None = None  # the harm as a fault of its own, such as an outage. Several may share one
    spell: Spell | None = None  # the timeline's, which has the exact counts
    failed: Indexes = field(default_factory=_no_rows)  # rows of the context's failures
    delayed: Indexes = field(default_factory=_no_rows)  # rows of its traffic
    evident_s: float = 0  # when it could first have been seen. A request sent earlier may have met it only later
    reach_s: float = 0  # what begins before this belongs with it, as the backlog of a freeze does

    def __post_init__(self) -> None:
        self.evident_s, self.reach_s = max(self.evident_s, self.start_s), max(self.reach_s, self.end_s)

    @property
    def facts(self) -> Struct | None:
        return self.finding.facts if self.finding else None


@dataclass(kw_only=True, eq=False)
class SlowHarm(Harm):
    lane: LaneModel
    rows: Indexes  # of its lane: every request that was served in it, on its replica if it has one
    last_sent_s: float
    felt: Excess  # the measure by which users felt it most
    is_patchy: bool  # a few requests were very slow, and the rest were not

    @property
    def lead_in_s(self) -> float:
        """When its cause may have been sent: with the oldest request that was open a usual reply's time into it.

        That is never before a fifth of its own length ahead of its start.
        """
        traffic = self.lane.traffic
        at_s = self.start_s + median(self.lane.usual_reply_s[self.rows])
        oldest_s = float(traffic.sent_s[traffic.open_in(at_s, at_s)].min(initial=self.start_s))
        return max(oldest_s, self.start_s - (self.last_sent_s - self.start_s) / 5)

    @property
    def factor(self) -> float:
        return self.felt.factor(self.rows)


def widest_slow_harm(harms: Iterable[Harm]) -> SlowHarm | None:
    """The one that delayed the most requests."""
    slow = (harm for harm in harms if isinstance(harm, SlowHarm))
    return max(slow, key=lambda harm: len(harm.delayed), default=None)
