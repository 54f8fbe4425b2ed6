"""Alerts about tidegauge itself. While it cannot record or judge, its silence must not pass for good news."""

import time
from dataclasses import dataclass

from reports.render.console import say, warn
from telemetry.records import Run
from telemetry.units import iso
from tidegauge.workflows.alerting.outbox import Outbox

_WELL_FOR_S = 10  # before it is over, since a disk that is nearly full takes some writes and not others


@dataclass
class OwnTrouble:
    """Each spell is told once when it begins, and once when it is over."""

    run: Run
    outbox: Outbox
    cause: str
    when_over: str
    _start_s: float | None = None
    _last_seen_s: float = 0

    def began(self, text: str) -> None:
        self._last_seen_s = time.time()
        if self._start_s is None:
            self._start_s = self._last_seen_s
            warn(text)
            self._send("firing", text, self._start_s, None)

    def ended(self) -> None:
        if self._start_s is not None and time.time() - self._last_seen_s >= _WELL_FOR_S:
            say(self.when_over, "green")
            self._send("resolved", self.when_over, self._start_s, self._last_seen_s)
            self._start_s = None

    def _send(self, state: str, text: str, start_s: float, end_s: float | None) -> None:
        """Sends the same keys as any other alert does, with 0 as the alert's number."""
        fields = {"state": state, "start": iso(start_s), "end": end_s and iso(end_s), "cause": self.cause}
        fields |= {"subject": None, "model": None, "harm": None, "run_id": self.run.run_id}
        where = self.run.name or self.run.target or self.run.source
        self.outbox.send(f"{state.upper()} on {where}: {text}", {**fields, "alert": 0})
