"""The time charts of a run. Each panel lists its sources, and shows the first that has data."""

from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from reports.blocks import Chart
from reports.charts.data import HeatMap, Mark, OverTime
from telemetry.figures.series import Lines, Series
from telemetry.metrics import LATENCY, TTFT
from telemetry.records import BUSY_GPU_SHARE, Event, EventCode
from telemetry.signals import OUTPUT_TOKENS, SIGNALS, Signal, SignalChart


class Panel(StrEnum):
    """A signal with a chart is a panel too."""

    CONCURRENCY = "concurrency"
    LATENCY = "latency"
    TTFT = "ttft"
    OUTCOMES = "outcomes"
    TOKENS = "tokens"
    LOAD = "load"
    GPU_CLOCK = "gpu_clock"
    GPU_POWER = "gpu_power"


class _Source(NamedTuple):
    title: str
    unit: str
    read: Callable[[], Lines]
    step_s: int | None = None  # if it is not the series' own


_RUN_PANELS = (Panel.CONCURRENCY, Panel.LATENCY, Panel.OUTCOMES, Panel.TOKENS)
_GPU_PANELS = (Panel.GPU_CLOCK, Panel.GPU_POWER)
BY_HAND = (EventCode.NOTE, EventCode.LOAD_CHANGED)  # events that a person caused, whose text labels their marks
_MOST_LABEL_CHARS = 30
_FPGA_ANSWERS = {
    "answered": "answered / span_s",
    "never answered": "if(answered * 2 < inferences, (inferences - answered) / span_s, 0)",
}


def _label(event: Event) -> str:
    if event.code not in BY_HAND:
        return ""
    return event.text if len(event.text) <= _MOST_LABEL_CHARS else f"{event.text[: _MOST_LABEL_CHARS - 1].rstrip()}…"


def event_marks(events: Sequence[Event]) -> list[Mark]:
    return [Mark(event.ts, None, _label(event)) for event in events]


def panel_chart(panel: Panel | Signal, series: Series, marks: Sequence[Mark] = ()) -> Chart | None:
    """None where there is no data for it."""
    for title, unit, read, step_s in _sources(panel, series):
        if lines := read():
            end_s = max(series.end_s, series.first_s + 1)
            data = OverTime(unit, lines, series.first_s, end_s, step_s or series.step_s, marks, series.replicas)
            return Chart(title, data)
    return None


def run_charts(series: Series, marks: Sequence[Mark] = ()) -> Iterator[Chart]:
    panels: list[Panel | Signal] = [*_RUN_PANELS, *(signal for signal in SIGNALS if signal.chart), *_GPU_PANELS]
    for panel in panels:
        if chart := panel_chart(panel, series, marks):
            yield chart
        if panel is Panel.LATENCY and (cells := series.latency_cells()):
            end_s = max(series.end_s, series.first_s + 1)
            heat = HeatMap(cells, series.first_s, end_s, series.heat_step_s, marks)
            yield Chart("Latency of each request, by when it was sent", heat)


def _sources(panel: Panel | Signal, series: Series) -> list[_Source]:
    peak = f", highest in each {series.step_s} s" if series.step_s > 1 else ""
    if isinstance(panel, Signal):
        chart = panel.chart or SignalChart(panel.name, "")
        title = chart.title if panel.of_host else chart.title + peak
        return [_Source(title, chart.unit, lambda: series.signal(panel, chart.scale))]
    window = f"in {series.window_s} s windows"
    means = f", as means over {series.rate_span_s} s" if panel is Panel.TOKENS and series.rate_span_s > 1 else ""
    lowest = peak.replace("highest", "lowest")
    is_busy = f"coalesce(busy_share >= {BUSY_GPU_SHARE}, true)"
    sources: dict[Panel, list[_Source]] = {
        Panel.OUTCOMES: [
            _Source(f"Requests by outcome{peak}", "requests/s", series.outcomes),
            _Source(f"Jobs, by the server's own log{peak}", "jobs/s", lambda: series.fpga(_FPGA_ANSWERS)),
        ],
        Panel.LATENCY: [
            _Source(f"Latency of ok requests, {window}", "ms", lambda: series.percentiles(LATENCY), series.window_s),
            _Source(f"Latency, by the server's own rollups{peak}", "ms", series.rollup_latency),
        ],
        Panel.TTFT: [
            _Source(f"Time to first token, {window}", "ms", lambda: series.percentiles(TTFT), series.window_s)
        ],
        Panel.CONCURRENCY: [_Source(f"Connections and requests in flight{peak}", "count", series.concurrency)],
        Panel.TOKENS: [
            _Source(f"Output by replica{means}{peak}", "tokens/s", lambda: series.rate(OUTPUT_TOKENS, summed=True)),
            _Source(f"Output{peak}", "tokens/s", series.received_tokens),
        ],
        Panel.LOAD: [
            _Source(
                f"Requests on each replica, running or waiting{peak}",
                "requests",
                lambda: series.gauge("running + coalesce(waiting, 0)"),
            ),
            _Source(f"Time that the board was busy{peak}", "% busy", lambda: series.fpga({"busy": "100 * busy_share"})),
        ],
        Panel.GPU_CLOCK: [_Source(f"GPU clock while busy{lowest}", "MHz", lambda: series.gpus("clock_mhz", is_busy))],
        Panel.GPU_POWER: [_Source(f"GPU power{peak}", "W", lambda: series.gpus("power_w"))],
    }
    return sources[panel]
