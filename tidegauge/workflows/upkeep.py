"""Keeps a live run's journals small: has them loaded when they have grown, and trims what is loaded."""

import contextlib
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from telemetry.errors import TidegaugeError
from telemetry.journal import JournalWriter
from telemetry.trimming import Trimmer

CHECK_EVERY_S = 1.0
LOAD_ABOVE_BYTES = 8 << 20
LOAD_AGAIN_AFTER_S = 60.0  # where the store was held or full


@contextlib.contextmanager
def kept_small(journals: Sequence[JournalWriter], store: Path) -> Iterator[None]:
    stopping = threading.Event()
    thread = threading.Thread(target=_keep_small, args=(list(map(Trimmer, journals)), store, stopping), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def _keep_small(trimmers: list[Trimmer], store: Path, stopping: threading.Event) -> None:
    next_load_s = 0.0
    while not stopping.wait(CHECK_EVERY_S):
        # On a full disk the journal stays as it is, and its writer says so.
        with contextlib.suppress(TidegaugeError, OSError):
            for trimmer in trimmers:
                trimmer.trim_if_due(time.monotonic())
            if time.monotonic() >= next_load_s and any(t.unloaded_bytes > LOAD_ABOVE_BYTES for t in trimmers):
                next_load_s = time.monotonic() + LOAD_AGAIN_AFTER_S
                _load(store, stopping)


def _load(store: Path, stopping: threading.Event) -> None:
    """Every command loads the journals first. In a process of its own, that does not slow the traffic passing by."""
    command = [sys.executable, "-P", "-m", "tidegauge", "runs", "--store", str(store.absolute())]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, process_group=0) as child:
        while child.poll() is None:
            if stopping.wait(CHECK_EVERY_S):
                child.terminate()
                return
