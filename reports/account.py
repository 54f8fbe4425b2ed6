"""The peaks and worst moments of a run, as a report and a post-mortem tell them."""

from collections.abc import Iterator

from reports import words
from reports.words import clock, count, ms, number, percent
from telemetry.figures.windows import ENOUGH_FOR_P95, WINDOW_S
from telemetry.store.db import Row
from telemetry.units import from_iso

Cells = list[str]
_RECORD = "put 'tidegauge record' in front of the server"
_TIMING_LOG = "log $msec and $request_time, or use 'tidegauge record'"


def account(report: Row) -> Iterator[Cells]:
    """The questions that an operator asks of a day."""

    def answer(key: str, text: str | None, advice: str) -> str:
        source = report["sources"].get(key)
        return f"{words.UNKNOWN}: {advice}" if text is None else f"{text} ({source})" if source else text

    def amount(key: str) -> str | None:
        return None if report[key] is None else number(report[key])

    half_hour, burst, empty = report["busiest_half_hour"], report["heaviest_burst"], report["queue_empty_share"]
    yield from _worst_windows(report)
    yield ["Most requests in flight", answer("peak_in_flight", amount("peak_in_flight"), _TIMING_LOG)]
    yield ["Most connections at once", answer("peak_connections", amount("peak_connections"), _RECORD)]
    gauges = _RECORD if report["run"]["protocol"] == "fpga" else "scrape each replica with --replica"
    yield ["Most inferences at once", answer("peak_inferences", amount("peak_inferences"), gauges)]
    yield ["Time with an empty queue", answer("queue_empty_share", None if empty is None else percent(empty), gauges)]
    visitors = (
        half_hour and f"{count(half_hour['visitors'], 'visitor')}, from {_not_before(half_hour['start'], report)}"
    )
    yield ["Busiest half hour", answer("busiest_half_hour", visitors, "log a visitor key or $remote_addr")]
    text = (
        burst
        and f"{count(burst['requests'], 'request')} by {burst['visitor']} in the 5 minutes from {clock(burst['start'])}"
    )
    if burst and burst["overlaps_worst_window"] is not None:
        text += f"; it {'overlaps' if burst['overlaps_worst_window'] else 'does not overlap'} the worst window"
    yield ["Heaviest burst", answer("heaviest_burst", text, _RECORD)]
    drift = report["drift"]
    trend = drift and f"{drift['trend']}: median {ms(drift['early_p50_ms'])} early, {ms(drift['late_p50_ms'])} late"
    yield ["Latency over time", answer("drift", trend, "too few timed requests")]


def _not_before(start: str, report: Row) -> str:
    return clock(max(start, report["start"] or report["run"]["started_at"] or start, key=from_iso))


def _worst_windows(report: Row) -> Iterator[Cells]:
    def during(window: Row) -> str:
        return f"{_not_before(window['start'], report)} to {clock(from_iso(window['start']) + WINDOW_S)}"

    worst, sound, errors = report["worst_window"], report["worst_window_min20"], report["worst_error_window"]
    if worst:
        few = "; so few that this is just the slowest" if worst["requests"] < ENOUGH_FOR_P95 else ""
        yield ["Worst 30 s p95", f"{ms(worst['p95_ms'])}, {during(worst)} ({count(worst['requests'], 'request')}{few})"]
    elif (own := report["server_totals"]) and (rollup := own["worst_rollup"]):
        text = f"the server's own worst {words.span(rollup['window_s'])} rollup had {ms(rollup['p95_ms'])}"
        yield ["Worst 30 s p95", f"{words.UNKNOWN}; {text}, from {clock(rollup['start'])}"]
    else:
        advice = "no request succeeded" if report["requests"] and "ok" not in report["outcomes"] else _TIMING_LOG
        yield ["Worst 30 s p95", f"{words.UNKNOWN}: {_RECORD if report['server_totals'] else advice}"]
    if sound and sound != worst:
        yield [
            "Worst with 20+ requests",
            f"{ms(sound['p95_ms'])}, {during(sound)} ({count(sound['requests'], 'request')})",
        ]
    if errors:
        yield [
            "Worst 30 s of failures",
            f"{number(errors['failed'])} of {number(errors['requests'])}, {during(errors)}",
        ]
