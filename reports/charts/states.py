"""The timeline as a chart, with a strip for each model and replica."""

from collections.abc import Sequence

from reports.blocks import Chart
from reports.charts.data import Bar, States
from telemetry.figures.series import Series
from telemetry.service.spells import Lane, State
from telemetry.service.strips import Strip


def states_chart(strips: Sequence[Strip], series: Series) -> Chart:
    def name(lane: Lane) -> str:
        return " on ".join(filter(None, (lane.name, lane.replica))) or "the target"

    bars = [
        Bar(name(lane), "no fault seen" if state is State.IDLE and not has_requests else state, start_s, end_s)
        for lane, stretches, has_requests in strips
        for start_s, end_s, state in stretches
    ]
    return Chart("State of service", States(bars, series.first_s, max(series.end_s, series.first_s + 1), series.step_s))
