"""The one line that `watch` and `record` keep up to date."""

import time
from collections.abc import Sequence
from types import TracebackType

from rich.live import Live

from reports.analysis.alerts import Alert
from reports.analysis.live import LiveStats
from reports.render.console import say
from reports.render.terminal import make_console, plain
from reports.words import count, ms, number, span
from telemetry.live.tally import PERCENTS
from telemetry.metrics import LATENCY
from telemetry.records import Outcome, RunSource
from telemetry.results import SloResult

# Away from a terminal the line goes to a log, perhaps for months. So it is written often only at first.
_EARLY_S = 120
_EARLY_EVERY_S = 4.0
_LATER_EVERY_S = 60.0


def status_words(
    stats: LiveStats, unanswered: int, slos: Sequence[SloResult], alerts: Sequence[Alert], has_crashed_check: bool
) -> str:
    recent, whole = stats.tallies()
    parts = [span(round(stats.elapsed_s))]
    if stats.run and stats.run.source is RunSource.RECORD:
        parts += [f"{number(whole.outcomes.total())} done", f"{number(whole.failed + unanswered)} errors"]
        in_flight = f"{number(stats.in_flight)} in flight"
        if silent := len(stats.present.hanging):
            in_flight += f" ({number(silent)} silent)"
        parts.append(in_flight)
        if recent.outcomes[Outcome.OK]:
            parts.append(f"latency p95 (30 s) {ms(recent.percentiles_ms(LATENCY)[PERCENTS.index(95)])}")
    if replicas := [replica for replica in stats.replicas.values() if replica.is_up is not None]:
        up = [replica for replica in replicas if replica.is_up]
        parts.append(f"{len(up)} of {count(len(replicas), 'replica')} up")
        if rates := [rate for replica in up if (rate := replica.recent_tokens_per_s) is not None]:
            parts.append(f"{number(sum(rates))} tokens/s")
        if waiting := sum(replica.latest.waiting or 0 for replica in up):
            parts.append(f"{number(waiting)} waiting")
    parts += [f"{result.verdict.upper()} {result.slo.text}" for result in slos]
    if causes := [alert.latest.cause for alert in alerts]:
        parts.append(f"FIRING: {', '.join(causes)}")
    if has_crashed_check:
        parts.append("a check crashed")
    return "  ".join(parts)


class StatusLine:
    def __init__(self) -> None:
        console = make_console(stderr=True)
        self._live = Live(console=console, auto_refresh=False, transient=True) if console.is_terminal else None
        self._began_s = self._due_s = time.monotonic()

    def __enter__(self) -> "StatusLine":
        if self._live:
            self._live.start()
            self._live.console.show_cursor(True)  # this process may be killed before it can restore the cursor
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self._live:
            self._live.stop()

    def show(self, text: str, is_news: bool = False) -> None:
        """A log gets a line now and then, and also with each alert."""
        if self._live:
            self._live.update(plain(text), refresh=True)
        elif (now_s := time.monotonic()) >= self._due_s or is_news:
            self._due_s = now_s + (_EARLY_EVERY_S if now_s - self._began_s < _EARLY_S else _LATER_EVERY_S)
            say(text)
