"""The peaks and worst moments of a run, as a report and a post-mortem tell them."""

import math
from collections.abc import Callable, Iterator
from datetime import datetime

from reports.analysis.report import Report
from reports.blocks import SpanText
from reports.documents.phrases import SOURCE_WORDS
from reports.words import UNKNOWN, clock_within, count, ms, number, percent, span
from telemetry.figures.visitors import BURST_S, HALF_HOUR_S
from telemetry.figures.windows import ENOUGH_FOR_P95, WINDOW_S
from telemetry.records import WITHOUT_OWN_ROWS, ServerProtocol
from telemetry.results import Burst, ErrorWindow, FigureSource, LatencyWindow

_RECORD = "put 'tidegauge record' in front of the server"
_TIMING_LOG = "log $msec and $request_time, or use 'tidegauge record'"


def peak_rows(report: Report, span_s: float = math.inf) -> Iterator[list[str]]:
    """The questions that an operator asks of a day. Where there is no answer, it says how to get one.

    Those about a window longer than `span_s` are left out.
    """
    peaks, sources, drift = report.figures.peaks, report.figures.peaks.sources, report.figures.drift
    is_fpga = report.run.protocol is ServerProtocol.FPGA
    gauges = _to_get_rows(report, _RECORD) if is_fpga else "scrape each replica with --replica"
    sockets = _to_get_rows(report, _RECORD) if is_fpga else "only WebSocket connections are counted"
    if span_s >= WINDOW_S:
        yield from _worst_windows(report)
    for label, value, as_words, source, advice in (
        ("Most requests in flight", peaks.peak_in_flight, number, None, _to_get_rows(report, _TIMING_LOG)),
        ("Most connections at once", peaks.peak_connections, number, sources.peak_connections, sockets),
        ("Most inferences at once", peaks.peak_inferences, number, sources.peak_inferences, gauges),
        ("Time with an empty queue", peaks.queue_empty_share, percent, sources.queue_empty_share, gauges),
    ):
        yield [label, _answer(None if value is None else as_words(value), advice, source)]
    busiest = peaks.busiest_half_hour
    visitors = f"{count(busiest.visitors, 'visitor')}, from {_not_before(busiest.start, report)}" if busiest else None
    if span_s >= HALF_HOUR_S:
        yield ["Busiest half hour", _answer(visitors, "log a visitor key or $remote_addr", sources.busiest_half_hour)]
    if span_s >= BURST_S:
        burst = _burst(peaks.heaviest_burst, report) if peaks.heaviest_burst else None
        yield ["Heaviest burst", _answer(burst, _to_get_rows(report, _RECORD))]
        trend = f"{drift.trend}: median {ms(drift.early_p50_ms)} early, {ms(drift.late_p50_ms)} late" if drift else None
        yield ["Latency over time", _answer(trend, "too few timed requests")]


def _to_get_rows(report: Report, advice: str) -> str:
    """The advice, if the run's source may lack rows. Otherwise a figure is missing only for lack of traffic."""
    return advice if report.run.source in WITHOUT_OWN_ROWS else "there was too little traffic"


def _clock(report: Report) -> Callable[[float | datetime], str]:
    run, totals = report.run, report.figures.totals
    if totals.start and totals.end:
        return clock_within(totals.start.timestamp(), totals.end.timestamp())
    return clock_within(run.began_s, run.ended_at or run.started_at or run.created_at)


def _answer(text: str | None, advice: str, source: FigureSource | None = None) -> str:
    if text is None:
        return f"{UNKNOWN}: {advice}"
    return f"{text} ({SOURCE_WORDS[source]})" if source else text


def _burst(burst: Burst, report: Report) -> str:
    text = f"{count(burst.requests, 'request')} by {burst.visitor} in the 5 minutes from {_clock(report)(burst.start)}"
    if burst.overlaps_worst_window is None:
        return text
    return f"{text}; it {'overlaps' if burst.overlaps_worst_window else 'does not overlap'} the worst window"


def _not_before(start: datetime, report: Report) -> str:
    """A window may begin before the run does, which would only puzzle a reader."""
    first = report.figures.totals.start
    return _clock(report)(max(start.timestamp(), first.timestamp() if first else report.run.started_at or 0))


def window_text(text: str, window: LatencyWindow | ErrorWindow) -> SpanText:
    return SpanText(text, window.start.timestamp(), window.start.timestamp() + WINDOW_S)


def _worst_windows(report: Report) -> Iterator[list[str]]:
    def during(window: LatencyWindow | ErrorWindow) -> str:
        return f"{_not_before(window.start, report)} to {_clock(report)(window.start.timestamp() + WINDOW_S)}"

    peaks, totals, own = report.figures.peaks, report.figures.totals, report.figures.server_totals
    if worst := peaks.worst_window:
        few = "; so few that this is just the slowest" if worst.requests < ENOUGH_FOR_P95 else ""
        text = f"{ms(worst.p95_ms)}, {during(worst)} ({count(worst.requests, 'request')}{few})"
        yield ["Worst 30 s p95", window_text(text, worst)]
    elif own and (rollup := own.worst_rollup):
        text = f"the server's own worst {span(rollup.window_s)} rollup had {ms(rollup.p95_ms)}"
        yield ["Worst 30 s p95", f"{UNKNOWN}; {text}, from {_clock(report)(rollup.start)}"]
    elif totals.latency_ms.count:
        yield ["Worst 30 s p95", _answer(None, "the span holds no whole 30 s with a timed request")]
    else:
        advice = "no request succeeded" if totals.requests and not totals.ok else _to_get_rows(report, _TIMING_LOG)
        yield ["Worst 30 s p95", _answer(None, _to_get_rows(report, _RECORD) if own else advice)]
    if (sound := peaks.worst_window_min20) and sound != worst:
        text = f"{ms(sound.p95_ms)}, {during(sound)} ({count(sound.requests, 'request')})"
        yield ["Worst with 20+ requests", window_text(text, sound)]
    if errors := peaks.worst_error_window:
        text = f"{number(errors.failed)} of {number(errors.requests)}, {during(errors)}"
        yield ["Worst 30 s of failures", window_text(text, errors)]
