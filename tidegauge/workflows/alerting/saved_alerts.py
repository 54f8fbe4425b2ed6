"""Open alerts outlast a monitor, so that a restart neither repeats one nor leaves it without its end."""

import contextlib
import hashlib
import os
import time
from pathlib import Path

import msgspec

from reports.analysis.alerts import Alerts
from telemetry.journal import journal_folder
from telemetry.records import Run

_FRESH_FOR_S = 600


class SavedAlerts:
    def __init__(self, store: Path, run: Run) -> None:
        history = f"{run.source} {run.name or run.target or run.run_id}"
        self._path = journal_folder(store) / f"open-alerts-{hashlib.sha256(history.encode()).hexdigest()[:16]}"

    def load(self) -> Alerts:
        """None are open if the file is missing, old, or of a release that kept other things."""
        with contextlib.suppress(OSError, msgspec.DecodeError):
            if time.time() - self._path.stat().st_mtime < _FRESH_FOR_S:
                return msgspec.json.decode(self._path.read_bytes(), type=Alerts)
        return Alerts()

    def save(self, alerts: Alerts) -> None:
        """On a full disk an alert may be told twice, which is better than not at all."""
        with contextlib.suppress(OSError):
            if not alerts.remembers_any:
                self._path.unlink(missing_ok=True)
                return
            draft = self._path.with_name(f"{self._path.name}-{os.getpid()}")
            draft.write_bytes(msgspec.json.encode(alerts))
            draft.replace(self._path)
