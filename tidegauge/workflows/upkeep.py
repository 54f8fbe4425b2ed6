"""Keeps a live run small: has its journals loaded when they have grown, trims what is loaded, and prunes old rows.

The store is touched only by a process of its own, which does not slow the traffic passing by.
"""

import contextlib
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from reports.render.console import warn
from telemetry.errors import TidegaugeError
from telemetry.journal import JournalWriter
from telemetry.trimming import Trimmer

CHECK_EVERY_S = 1.0
LOAD_ABOVE_BYTES = 8 << 20
LOAD_AGAIN_AFTER_S = 60.0  # where the store was held or full
_PRUNINGS_IN_KEPT_TIME = 10  # so that rows outlive --keep-raw by about a tenth, within the two bounds below
_SHORTEST_PRUNE_GAP_S = 5
_LONGEST_PRUNE_GAP_S = 3600


@contextlib.contextmanager
def kept_small(journals: Sequence[JournalWriter], store: Path, keep_raw_s: float | None = None) -> Iterator[None]:
    stopping = threading.Event()
    thread = threading.Thread(
        target=_keep_small, args=(list(map(Trimmer, journals)), store.absolute(), keep_raw_s, stopping), daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def _keep_small(trimmers: list[Trimmer], store: Path, keep_raw_s: float | None, stopping: threading.Event) -> None:
    next_load_s = next_prune_s = 0.0
    while not stopping.wait(CHECK_EVERY_S):
        # On a full disk the journal stays as it is, and its writer says so.
        with contextlib.suppress(TidegaugeError, OSError):
            for trimmer in trimmers:
                trimmer.trim_if_due(time.monotonic())
            if time.monotonic() >= next_load_s and any(t.unloaded_bytes > LOAD_ABOVE_BYTES for t in trimmers):
                next_load_s = time.monotonic() + LOAD_AGAIN_AFTER_S
                _run(["tidegauge", "runs", "--store", str(store)], stopping)  # every command loads the journals first
            if keep_raw_s and time.monotonic() >= next_prune_s:
                gap_s = max(_SHORTEST_PRUNE_GAP_S, keep_raw_s / _PRUNINGS_IN_KEPT_TIME)
                next_prune_s = time.monotonic() + min(_LONGEST_PRUNE_GAP_S, gap_s)
                if problem := _run(["tidegauge.workflows.pruning", str(store)], stopping):
                    warn(f"--keep-raw could not drop old rows this time. {problem}")


def _run(module_and_arguments: list[str], stopping: threading.Event) -> str | None:
    """Runs a module until it ends or we stop. If it failed, this returns the last line of its standard error."""
    command, quiet = [sys.executable, "-P", "-m", *module_and_arguments], subprocess.DEVNULL
    with subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=subprocess.PIPE, process_group=0) as child:
        while not stopping.is_set():
            with contextlib.suppress(subprocess.TimeoutExpired):
                said = child.communicate(timeout=CHECK_EVERY_S)[1].decode(errors="replace").strip()
                return said.rpartition("\n")[2] if child.returncode else None
        child.terminate()
    return None
