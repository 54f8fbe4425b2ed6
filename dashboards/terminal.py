"""The live view: a panel on a terminal, plain lines anywhere else. Both go to standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import TracebackType

from rich.console import Group
from rich.control import Control
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.segment import ControlType

from dashboards.alarms import silence_words
from dashboards.live import LiveStats
from dashboards.tally import LIVE_TIMINGS, PERCENTS
from reports.blocks import Table
from reports.render.terminal import make_console, plain, table
from reports.words import ms, number, span
from telemetry.metrics import LATENCY
from telemetry.records import Outcome

_PANEL_EVERY_S, _LINE_EVERY_S = 1.0, 5.0


def say(text: str, style: str = "") -> None:
    make_console(stderr=True).print(plain(text, style), soft_wrap=True)


def clear_line() -> None:
    """Of a status that another process keeps there."""
    if (console := make_console(stderr=True)).is_terminal:
        console.control(Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2)))


def warn(text: str) -> None:
    clear_line()
    say(f"Warning: {text}", "yellow")


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal; elsewhere, a line every few seconds."""
    console, due_s = make_console(stderr=True), time.monotonic() + _PANEL_EVERY_S

    def now_and_then(text: str) -> None:
        nonlocal due_s
        if time.monotonic() > due_s:
            due_s = time.monotonic() + _LINE_EVERY_S
            say(text)

    with console.status("") if console.is_terminal else nullcontext() as status:
        yield (lambda text: status.update(plain(text))) if status else now_and_then


class TerminalView:
    def __init__(self, stats: LiveStats, duration_s: float | None, requests: int | None) -> None:
        self._stats, self._duration_s, self._requests = stats, duration_s, requests
        console = make_console(stderr=True)
        self._panel = Live(console=console, auto_refresh=False, transient=True) if console.is_terminal else None
        self._due_s = time.monotonic() + (_PANEL_EVERY_S if self._panel else 2 * _PANEL_EVERY_S)
        self.caption = ""

    def __enter__(self) -> "TerminalView":
        if self._panel:
            self._panel.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self._panel:
            self._panel.stop()

    def refresh(self) -> None:
        if time.monotonic() < self._due_s:
            return
        self._due_s = time.monotonic() + (_PANEL_EVERY_S if self._panel else _LINE_EVERY_S)
        stats = self._stats
        recent, whole = stats.tallies()
        done = whole.outcomes.total()
        status = (
            f"{self.caption}{span(round(stats.elapsed_s))}  {number(done)} done  "
            f"{number(stats.per_s(recent.outcomes.total(), True))} requests/s  "
            f"{number(stats.per_s(recent.output_tokens, True))} tokens/s  "
            f"{number(stats.in_flight)} in flight  {number(whole.failed)} errors"
        )
        warning = "The generator is the limit." if recent.health.limits() else ""
        warning = silence_words(silence) if (silence := stats.silence) else warning
        if self._panel is None:
            latency = "/".join(map(ms, recent.percentiles_ms(LATENCY))) if recent.outcomes[Outcome.OK] else "none yet"
            say(f"{status}  latency p50/p95/p99 (30 s): {latency}  {warning}".rstrip())
            return
        shares = [done / self._requests] if self._requests else []
        shares += [stats.elapsed_s / self._duration_s] if self._duration_s else []
        rows = Table(
            ["last 30 s", *(f"p{percent}" for percent in PERCENTS)],
            [
                [str(timing.slo_name), *("-" if v is None else ms(v) for v in recent.percentiles_ms(timing))]
                for timing in LIVE_TIMINGS
            ],
        )
        bar = ProgressBar(total=1 if shares else None, completed=min(1, max(shares, default=0)), width=60)
        self._panel.update(Group(plain(status), bar, plain(warning, "bold red"), table(rows)), refresh=True)
