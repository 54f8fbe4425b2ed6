"""The live view: a panel on a terminal, plain lines anywhere else. Both go to standard error."""

import time
from types import TracebackType

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar

from reports.analysis.live import LiveStats
from reports.blocks import Table
from reports.documents.present import trouble_words
from reports.render.console import say
from reports.render.terminal import make_console, plain, table
from reports.words import ms, number, span
from telemetry.live.tally import LIVE_TIMINGS, PERCENTS
from telemetry.metrics import LATENCY
from telemetry.records import Outcome

_PANEL_EVERY_S = 1.0
_LINE_EVERY_S = 5.0  # lines pile up in a log, so they come less often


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
            f"{number(stats.per_s(recent.outcomes.total(), recent=True))} requests/s  "
            f"{number(stats.per_s(recent.output_tokens, recent=True))} tokens/s  "
            f"{number(stats.in_flight)} in flight  {number(whole.failed)} errors"
        )
        warning = "The generator is the limit." if recent.health.limits() else ""
        warning = next(trouble_words(stats.present), warning)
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
