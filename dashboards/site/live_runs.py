"""The runs that are going on now, followed through their journals without touching the store."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from reports.analysis.live import LiveStats
from telemetry.journal import (
    ALERTS,
    JournalReader,
    is_live,
    journal_folder,
    journal_name,
    journal_path,
    journals_by_run,
)
from telemetry.live.recent import RecentRows


class LiveRuns:
    def __init__(self, store: Path) -> None:
        self._store, self._lock = store, threading.Lock()
        self._stats: dict[str, LiveStats] = {}
        self._rows: dict[str, RecentRows] = {}
        self._readers: dict[Path, JournalReader] = {}

    @contextlib.contextmanager
    def now(self) -> Iterator[dict[str, LiveStats]]:
        """Each live run's figures, by its id. No other thread changes them while the block lasts."""
        with self._lock:
            self._follow()
            yield self._stats

    def is_judged(self, run_id: str) -> bool:
        """Whether live alerts are being worked out for it."""
        return any(map(is_live, journal_folder(self._store).glob(journal_name(run_id, f"{ALERTS}*"))))

    def _follow(self) -> None:
        live = {
            run: paths for run, paths in journals_by_run(self._store).items() if is_live(journal_path(self._store, run))
        }
        self._stats = {run: self._stats.get(run) or LiveStats() for run in live}
        self._rows = {run: self._rows.get(run) or RecentRows(run) for run in live}
        self._readers = {
            path: self._readers.get(path) or JournalReader(path) for paths in live.values() for path in paths
        }
        for run, paths in live.items():
            for batch in (batch for path in paths for batch in self._readers[path].batches()):
                self._stats[run].add(batch)
                self._rows[run].add(batch)
            self._stats[run].now_s = time.time()  # a quiet recorder writes nothing, yet its last 30 s move on
            self._stats[run].present = self._rows[run].present(time.time())
