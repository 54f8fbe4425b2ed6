"""The kinds of chart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from telemetry.results import HeatCell, Verdict

Line = Sequence[tuple[float, float | None]]  # each point's x and y; None is a gap


@dataclass(frozen=True)
class Mark:
    """An incident (a shaded span) or an event (a dashed line) on a time chart."""

    start_s: float
    end_s: float | None
    label: str


@dataclass
class OverTime:
    """Each point holds for `step_s` from its Unix time."""

    unit: str
    lines: Mapping[str, Line]
    start_s: float
    end_s: float
    step_s: float
    marks: Sequence[Mark] = ()
    replicas: Sequence[str] = ()  # all of the run's, so that each keeps its colour where others are missing


@dataclass
class HeatMap:
    """Each cell holds for `step_s`."""

    cells: Sequence[HeatCell]
    start_s: float
    end_s: float
    step_s: float
    marks: Sequence[Mark] = ()


@dataclass
class States:
    """Each bar's row is a model or a replica, its part is a state, and its times are Unix times."""

    bars: Sequence["Bar"]
    start_s: float
    end_s: float
    step_s: float  # what a point on it stands for
    marks: Sequence[Mark] = ()


@dataclass
class OverLoad:
    unit: str
    lines: Mapping[str, Line]
    load_unit: str


@dataclass
class OverDepth:
    unit: str
    lines: Mapping[str, Line]
    intervals: Mapping[str, Sequence[tuple[float, float, float]]]  # each point's x, and its low and high y


@dataclass
class OverNights:
    unit: str
    line: Line
    nights_s: Sequence[float]  # every night, including those with no value
    verdicts: Sequence[Verdict]  # of each of those
    changes_s: Sequence[float] = ()  # the nights on which the job's settings had changed


@dataclass
class Interval:
    name: str
    change_percent: float
    low_percent: float
    high_percent: float


@dataclass
class Intervals:
    rows: Sequence[Interval]


@dataclass
class TradeOffPoint:
    name: str
    x: tuple[float, float, float]  # its value, and its interval's low and high
    y: tuple[float, float, float]


@dataclass
class TradeOff:
    points: Sequence[TradeOffPoint]
    x_unit: str
    y_unit: str


@dataclass
class Bar:
    row: str
    part: str
    from_s: float
    to_s: float


@dataclass
class Waterfall:
    bars: Sequence[Bar]
    parts: Sequence[str]  # all that a bar could be, so that each keeps its colour


TimeChart = OverTime | HeatMap | States
ChartData = TimeChart | Waterfall | OverLoad | OverDepth | OverNights | Intervals | TradeOff
