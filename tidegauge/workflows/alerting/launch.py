"""The command's side of the monitor."""

import contextlib
import subprocess
import threading
from collections.abc import Iterator

import msgspec

from dashboards.terminal import clear_line, warn
from loadgen.children import send_line, spawn

_LAST_WORDS_S = 20


class MonitorSettings(msgspec.Struct, kw_only=True):
    store: str
    run_id: str
    slo_window_s: float
    webhook_env: str | None


@contextlib.contextmanager
def monitored(settings: MonitorSettings) -> Iterator[None]:
    """At the end, the monitor is waited for only if it may have something left to send."""
    child, stopping = spawn("tidegauge.workflows.alerting", stdout=2), threading.Event()
    send_line(child, msgspec.json.encode(settings))

    def report_its_death() -> None:
        child.wait()
        if not stopping.is_set():
            warn("Live alerts have stopped, so no incident will be announced. Recording goes on. Restart it.")

    threading.Thread(target=report_its_death, daemon=True).start()
    try:
        yield
    finally:
        stopping.set()
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            assert child.stdin
            child.stdin.close()
            child.wait(_LAST_WORDS_S if settings.webhook_env else 0)
        child.kill()
        child.wait()
        clear_line()
