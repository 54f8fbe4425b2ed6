"""What is said when an alert fires, and when it is over."""

from reports.analysis.alerts import AlertState, Announcement
from reports.documents.phrases import slo_sentence
from reports.words import span
from telemetry.records import Run
from telemetry.results import SloResult


def missed_slo_sentence(result: SloResult, window_s: float) -> str:
    return f"Over the last {span(window_s)}, {slo_sentence(result)}."


def alert_text(run: Run, announcement: Announcement) -> str:
    alert, where = announcement.alert, f"{run.name or run.target or run.source}{' (simulated)' * bool(run.simulated)}"
    if announcement.state is AlertState.FIRING:
        return f"FIRING on {where}: {alert.latest.sentence}"
    after = f"RESOLVED on {where}, after {span(round(alert.end_s - alert.start_s))}"
    return f"{after}: {alert.latest.sentence if alert.latest.harm else f'{alert.latest.subject} is no longer missed.'}"
