"""Our own processes take turns at the store. One that another program holds is soon reported.

DuckDB's lock does not say whose it is. So while one of ours has a store open, it also holds a shared lock on the
store's folder, which needs no file and works where nothing can be written.
"""

import fcntl
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb

from telemetry.errors import StoreUnavailable

LOCK_WAIT_S = 2.0  # for another program
OWN_WAIT_S = 900.0  # for one of ours
POLL_S = 0.03


@contextmanager
def in_turn(
    path: Path, open_store: Callable[[], duckdb.DuckDBPyConnection], wait_s: float
) -> Iterator[duckdb.DuckDBPyConnection]:
    """Opens the store once it is free. With a `wait_s` of 0, it does not wait even for one of our own processes."""
    connection = _when_free(path, open_store, wait_s)
    with _folder_lock(path, fcntl.LOCK_SH, tries=3), connection:
        yield connection


def _when_free(
    path: Path, open_store: Callable[[], duckdb.DuckDBPyConnection], wait_s: float
) -> duckdb.DuckDBPyConnection:
    started_s = ours_at_s = time.monotonic()
    has_announced_wait = False
    while True:
        try:
            return open_store()
        except duckdb.ConnectionException:
            holder = "another connection in this process"
        except duckdb.IOException as error:
            if "Could not set lock" not in str(error):
                raise
            named = re.search(r"held in (.*?\(PID \d+\))", str(error))
            holder = named[1] if named else "another process"
        with _folder_lock(path, fcntl.LOCK_EX) as is_ours:
            now_s = time.monotonic()
        if is_ours:
            ours_at_s = now_s
            if not wait_s or now_s - started_s >= OWN_WAIT_S:
                raise StoreUnavailable(f"Another tidegauge is still busy with the store {path}. Try again later.")
            if now_s - started_s >= wait_s and not has_announced_wait:
                has_announced_wait = True
                print("Waiting for another tidegauge to finish with the store.", file=sys.stderr)
        elif now_s - ours_at_s >= wait_s:
            raise StoreUnavailable(f"The store {path} is held by {holder}. Close it there and try again.")
        time.sleep(POLL_S)


@contextmanager
def _folder_lock(path: Path, kind: int, tries: int = 1) -> Iterator[bool]:
    """Gives whether someone else's lock stood in the way. A folder that cannot be locked is taken to be free."""
    folder, is_taken = None, False
    with suppress(OSError):
        folder = os.open(path.resolve().parent, os.O_RDONLY)
        for attempt in range(tries):
            time.sleep(attempt * POLL_S / 10)
            try:
                fcntl.flock(folder, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                is_taken = True
            else:
                is_taken = False
                break
    try:
        yield is_taken
    finally:
        if folder is not None:
            os.close(folder)
