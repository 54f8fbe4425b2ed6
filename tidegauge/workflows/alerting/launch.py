"""The command's side of the monitor."""

import contextlib
import subprocess
import threading
import time

import msgspec

from loadgen.children import send_line, spawn
from reports.render.console import clear_line
from tidegauge.workflows.alerting.own_trouble import OwnTrouble

HANDED_OVER = b"handed over"
_WAIT_FOR_LAST_ALERTS_S = 20
_POLL_S = 0.5
# The wait before a restart doubles for as long as the monitor keeps dying.
_FIRST_WAIT_S = 1
_LONGEST_WAIT_S = 60
_SETTLED_AFTER_S = 5  # a monitor that has lived this long counts as working again


class MonitorSettings(msgspec.Struct, kw_only=True):
    store: str
    run_id: str
    slo_window_s: float
    webhook_env: str | None
    restarts: int = 0


class MonitorProcess:
    """Keeps a monitor running until it is stopped."""

    def __init__(self, settings: MonitorSettings, trouble: OwnTrouble) -> None:
        self._settings, self._trouble = settings, trouble
        self._stopping = threading.Event()
        self._child = self._start()
        self._keeper = threading.Thread(target=self._keep_alive, daemon=True)
        self._keeper.start()

    def _start(self) -> "subprocess.Popen[bytes]":
        child = spawn("tidegauge.workflows.alerting", stdout=2)
        send_line(child, msgspec.json.encode(self._settings))
        return child

    def _keep_alive(self) -> None:
        started_s, wait_s = time.monotonic(), _FIRST_WAIT_S
        while not self._stopping.wait(_POLL_S):
            alive_s = time.monotonic() - started_s
            if (status := self._child.poll()) is None:
                if alive_s > _SETTLED_AFTER_S:
                    self._trouble.ended()
                if alive_s > _LONGEST_WAIT_S:
                    wait_s = _FIRST_WAIT_S
                continue
            self._trouble.began(
                f"Live alerts have stopped: their monitor died (status {status}). It is being started again, and "
                "recording goes on."
            )
            self._close_input()
            if self._stopping.wait(wait_s):
                return
            self._settings.restarts += 1
            started_s, wait_s = time.monotonic(), min(2 * wait_s, _LONGEST_WAIT_S)
            with contextlib.suppress(OSError):  # as when memory is short, which the next try may find mended
                self._child = self._start()

    def _close_input(self) -> None:
        with contextlib.suppress(OSError):
            assert self._child.stdin
            self._child.stdin.close()

    def stop(self) -> None:
        """The monitor is waited for only if it may have something left to send."""
        self._stopping.set()
        self._keeper.join()
        self._close_input()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_WAIT_FOR_LAST_ALERTS_S if self._settings.webhook_env else 0)
        self._child.kill()
        self._child.wait()
        clear_line()

    def hand_over(self) -> None:
        """For when a successor's monitor carries on. This one sends what it has decided, and takes no last look."""
        self._stopping.set()
        self._keeper.join()
        send_line(self._child, HANDED_OVER)
        self._close_input()
