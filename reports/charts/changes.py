"""A comparison's changes, with their intervals."""

from collections.abc import Iterator, Sequence

from reports.analysis.compare.changes import Change
from reports.blocks import Chart
from reports.charts.data import Interval, Intervals
from telemetry.metrics import Unit


def change_charts(changes: Sequence[Change]) -> Iterator[Chart]:
    """One chart of the changes that are a share of A, and so fit one axis."""
    rows = [
        Interval(change.metric.label, 100 * (change.change or 0), 100 * change.interval[0], 100 * change.interval[1])
        for change in changes
        if change.interval and change.metric.unit not in (Unit.SHARE, Unit.SECONDS)
    ]
    if rows:
        yield Chart("Changes, with their intervals", Intervals(rows))
