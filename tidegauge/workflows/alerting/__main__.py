"""The monitor's process. It reads its settings from standard input, and ends when that closes."""

import contextlib
import os
import select
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import msgspec

from dashboards.status import StatusLine, status_words
from dashboards.terminal import say, warn
from reports.analysis.alerts import AlertState, Announcement
from reports.documents.alerts import alert_text
from telemetry.errors import CannotMeasure, TidegaugeError
from telemetry.journal import ALERTS, MAIN, SCRAPER, JournalReader, JournalWriter, journal_path
from telemetry.records import Batch, Event, EventCode, Run
from telemetry.store.db import connect
from telemetry.store.labels import client_names, name_clients
from telemetry.units import Timeline, iso
from tidegauge.workflows.alerting.launch import MonitorSettings
from tidegauge.workflows.alerting.monitor import Monitor
from tidegauge.workflows.webhook import Webhook

_PAUSE_S = 1.5  # between looks, so that the monitor leaves most of a core to others
_NAMES_EVERY_S = 60
_RETRY_AFTER_S = (0, 2, 10, 60)
_LAST_SEND_S = 12
_NICENESS = 5


class Announcer:
    """Says it, keeps it with the run, and sends it. The webhook has a thread of its own, which keeps the order."""

    def __init__(self, settings: MonitorSettings) -> None:
        self._journal = JournalWriter(journal_path(Path(settings.store), settings.run_id, ALERTS), Batch())
        self._webhook = Webhook(settings.webhook_env, "--webhook-env") if settings.webhook_env else None
        self._sender = ThreadPoolExecutor(1)

    def announce(self, run: Run, announcement: Announcement, now_s: float) -> None:
        alert, text, is_firing = (
            announcement.alert,
            alert_text(run, announcement),
            announcement.state is AlertState.FIRING,
        )
        say(text, "bold red" if is_firing else "green")
        if self._webhook and alert.told:
            fields: dict[str, object] = {
                "state": announcement.state,
                "start": iso(alert.start_s),
                "end": None if is_firing else iso(alert.end_s),
                "cause": alert.told.cause,
                "subject": alert.told.subject,
                "harm": alert.latest.harm,
                "alert": alert.number,
                "run_id": run.run_id,
            }
            self._sender.submit(_send, self._webhook, text, fields)
        firing = EventCode.INCIDENT_FIRING if alert.latest.harm else EventCode.SLO_FIRING
        event = Event(now_s, "tidegauge", firing if is_firing else EventCode.ALERT_RESOLVED, text, str(alert.number))
        with contextlib.suppress(TidegaugeError):  # the command has said that the disk is full
            self._journal.append(Batch(events=[event]))

    def finish(self) -> None:
        wait([self._sender.submit(lambda: None)], _LAST_SEND_S)


def _send(webhook: Webhook, text: str, fields: dict[str, object]) -> None:
    for wait_s in _RETRY_AFTER_S:
        time.sleep(wait_s)
        try:
            return webhook.send(text, fields)
        except CannotMeasure as error:
            warn(f"{error} {'The alert is given up.' if wait_s == _RETRY_AFTER_S[-1] else 'It will be tried again.'}")
    return None


def _learn_names(monitor: Monitor, store: Path) -> None:
    with contextlib.suppress(TidegaugeError), connect(store, write=False, wait_s=0) as db:
        name_clients(monitor.rows.db, dict.fromkeys(client_names(monitor.rows.db), "") | client_names(db))


def main() -> None:
    settings, timeline = msgspec.json.decode(sys.stdin.buffer.readline(), type=MonitorSettings), Timeline()
    store = Path(settings.store)
    readers = [JournalReader(journal_path(store, settings.run_id, writer)) for writer in (MAIN, SCRAPER)]
    if not (run := next((batch.run for batch in JournalReader(readers[0].path).batches()), None)):
        return
    os.nice(_NICENESS)
    monitor, announcer, named_s, is_last = Monitor(run, settings.slo_window_s), Announcer(settings), 0.0, False
    with StatusLine() as status:
        while not is_last:
            is_last, now_s = bool(select.select([sys.stdin], [], [], _PAUSE_S if named_s else 0)[0]), timeline.now()
            if now_s - named_s > _NAMES_EVERY_S:
                named_s = now_s
                _learn_names(monitor, store)
            try:
                announcements = monitor.look(
                    [batch for reader in readers for batch in reader.batches()], now_s, is_last
                )
            except Exception as error:  # the next look may well succeed, and this one must not pass for a quiet one
                status.show(f"Cannot judge just now ({type(error).__name__}: {error}).")
                continue
            for announcement in announcements:
                announcer.announce(monitor.stats.run or run, announcement, now_s)
            open_alerts, silent = monitor.alerts.open, monitor.rows.silent
            status.show(status_words(monitor.stats, silent, monitor.slos, open_alerts, monitor.has_crashed_check))
    announcer.finish()


if __name__ == "__main__":
    main()
    os._exit(0)  # without waiting for a webhook that is still being tried
