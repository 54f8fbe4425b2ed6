"""The monitor's process. It reads its settings from standard input, and ends when that closes."""

import contextlib
import os
import select
import sys
from pathlib import Path

import msgspec

from dashboards.status import StatusLine
from reports.analysis.alerts import AlertState, Announcement
from reports.analysis.diagnosis.postmortem import earlier_scope
from reports.documents.alerts import alert_text
from reports.render.console import outliving_the_terminal, say
from telemetry.errors import TidegaugeError
from telemetry.journal import ALERTS, MAIN, SCRAPER, JournalReader, JournalWriter, journal_path
from telemetry.live.recent import EARLIER
from telemetry.records import Batch, Event, EventCode, Request, Run
from telemetry.store.db import connect
from telemetry.store.labels import client_names, name_clients
from telemetry.units import UnixClock, iso
from tidegauge.workflows.alerting.launch import HANDED_OVER, MonitorSettings
from tidegauge.workflows.alerting.monitor import Monitor
from tidegauge.workflows.alerting.outbox import Outbox
from tidegauge.workflows.alerting.own_trouble import OwnTrouble
from tidegauge.workflows.alerting.saved_alerts import SavedAlerts

_PAUSE_S = 1.5  # between looks, so that the monitor leaves most of a core to others
_NAMES_EVERY_S = 60
_NICENESS = 5
_COLUMNS = ", ".join(f"epoch({name}) AS {name}" if name == "sent_at" else name for name in Request.__struct_fields__)


class Announcer:
    """Prints each alert, keeps it with the run, and sends it to the webhook."""

    def __init__(self, settings: MonitorSettings) -> None:
        # A journal has one writer in its life, so a monitor that is started again has a new one.
        writer = f"{ALERTS}{settings.restarts or ''}"
        self._journal: JournalWriter | None = None
        with contextlib.suppress(TidegaugeError):  # a full disk is no reason to send no alerts
            self._journal = JournalWriter(journal_path(Path(settings.store), settings.run_id, writer), Batch())
        self.outbox = Outbox(settings.webhook_env)

    def announce(self, run: Run, announcement: Announcement, now_s: float) -> None:
        alert, is_firing = announcement.alert, announcement.state is AlertState.FIRING
        say(text := alert_text(run, announcement), "bold red" if is_firing else "green")
        if alert.told:
            fields: dict[str, object] = {
                "state": announcement.state,
                "start": iso(alert.start_s),
                "end": None if is_firing else iso(alert.end_s),
                "cause": alert.told.cause,
                "subject": alert.told.subject,
                "model": alert.told.service.model or None,
                "harm": alert.latest.harm,
                "alert": alert.number,
                "run_id": run.run_id,
            }
            self.outbox.send(text, fields)
        self.keep(run, announcement, now_s)

    def keep(self, run: Run, announcement: Announcement, now_s: float) -> None:
        alert = announcement.alert
        firing = EventCode.INCIDENT_FIRING if alert.latest.harm else EventCode.SLO_FIRING
        code = firing if announcement.state is AlertState.FIRING else EventCode.ALERT_RESOLVED
        event = Event(now_s, "tidegauge", code, alert_text(run, announcement), str(alert.number))
        with contextlib.suppress(TidegaugeError):  # the command has said that the disk is full
            if self._journal:
                self._journal.append(Batch(events=[event]))


def _load_client_names(monitor: Monitor, store: Path) -> None:
    with contextlib.suppress(TidegaugeError), connect(store, write=False, wait_s=0) as db:
        name_clients(monitor.rows.db, dict.fromkeys(client_names(monitor.rows.db), "") | client_names(db))


def _load_earlier_requests(monitor: Monitor, store: Path, run: Run) -> None:
    """The target's earlier runs show what is usual for it. They are left out if the store is held just now."""
    with contextlib.suppress(TidegaugeError), connect(store, write=False, wait_s=0) as db:
        if earlier := earlier_scope(db, run, run.created_at):
            monitor.rows.db.insert(
                "requests", EARLIER, db.structs(Request, f"SELECT {_COLUMNS} FROM {earlier.requests}")
            )


def main() -> None:
    # Unbuffered, or a second line could be read ahead and never wake `select`.
    from_command = os.fdopen(sys.stdin.fileno(), "rb", buffering=0)
    settings, unix_clock = msgspec.json.decode(from_command.readline(), type=MonitorSettings), UnixClock()
    store = Path(settings.store)
    readers = [JournalReader(journal_path(store, settings.run_id, writer)) for writer in (MAIN, SCRAPER)]
    if not (run := next((batch.run for batch in JournalReader(readers[0].path).batches()), None)):
        return
    os.nice(_NICENESS)
    monitor, announcer = Monitor(run, settings.slo_window_s), Announcer(settings)
    _load_earlier_requests(monitor, store, run)
    saved = SavedAlerts(store, run)
    monitor.alerts = saved.load()
    if not settings.restarts:  # alerts left open by an earlier run must show on this run's pages too
        for alert in monitor.alerts.open:
            announcer.keep(run, Announcement(AlertState.FIRING, alert), unix_clock.now())
    cannot_judge = OwnTrouble(run, announcer.outbox, "alerts_stopped", "Live alerts are working again.")
    names_read_s, is_last = 0.0, False
    with StatusLine() as status:
        while not is_last:
            pause_s = _PAUSE_S if names_read_s else 0  # the first look comes at once
            readable, _, _ = select.select([from_command], [], [], pause_s)
            is_last, now_s = bool(readable), unix_clock.now()
            if is_last and from_command.readline().strip() == HANDED_OVER:
                break
            if now_s - names_read_s > _NAMES_EVERY_S:
                names_read_s = now_s
                _load_client_names(monitor, store)
            try:
                announcements = monitor.look(
                    [batch for reader in readers for batch in reader.batches()], now_s, is_last
                )
            except Exception as error:  # the next look may well succeed, and this one must not pass for a quiet one
                status.show(text := f"Cannot judge just now ({type(error).__name__}: {error}).")
                cannot_judge.began(text)
                continue
            cannot_judge.ended()
            for announcement in announcements:
                announcer.announce(monitor.stats.run or run, announcement, now_s)
            saved.save(monitor.alerts)
            status.show(monitor.status(), is_news=bool(announcements))
    announcer.outbox.close()


if __name__ == "__main__":
    with outliving_the_terminal():
        main()
