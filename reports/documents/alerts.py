"""What is said when an alert fires, and when it is over."""

from reports.analysis.alerts import AlertState, Announcement
from reports.documents.phrases import slo_sentence
from reports.words import span
from telemetry.records import Run
from telemetry.results import SloResult


def missed_slo_sentence(result: SloResult, window_s: float) -> str:
    return f"Over the last {span(window_s)}, {slo_sentence(result)}."


def alert_text(run: Run, announcement: Announcement) -> str:
    alert, latest = announcement.alert, announcement.alert.latest
    where = run.name or run.target or run.source
    if run.simulated:
        where = f"{where} (simulated)"
    if announcement.state is AlertState.FIRING:
        return f"FIRING on {where}: {latest.sentence}"
    what = latest.sentence if latest.harm else f"{latest.subject} is no longer missed."
    return f"RESOLVED on {where}, after {span(round(alert.end_s - alert.start_s))}: {what}"
