"""The nightly's history."""

from collections.abc import Iterator, Sequence

from dashboards.site.page import Page, job_url, run_url
from reports.analysis.trends import TREND_NIGHTS, NightRecord, settings_changes_s, stored_nights
from reports.blocks import Block, Document, Heading, Link, Table, Text, TonedText
from reports.charts.results import trend_charts
from reports.documents.night import night_news
from reports.documents.phrases import TONES, simulated_label
from reports.words import count, moment
from telemetry.errors import BadInput
from telemetry.results import Verdict
from telemetry.store.db import Db

_TIME_FORMAT = "%Y-%m-%d %H:%M"
_NEW_SETTINGS = "The job's settings changed, so it is not compared with earlier nights"


def night_reason(night: NightRecord) -> str:
    return " ".join(f"{line.removesuffix('.')}." for line in night_news(night))


def night_text(night: NightRecord) -> Text:
    text = f"{night.verdict.upper()} on {moment(night.ts, _TIME_FORMAT)}. {night_reason(night)}"
    return Text(text.strip(), TONES[night.verdict], f"Nightly {night.name}:", job_url(night.name))


def nights_page(db: Db, job: str | None) -> Page:
    """Of all jobs, the worst first; or every night of one."""
    nights = stored_nights(db)
    latest = {night.name: night for night in nights if job in (None, night.name)}
    if job and not latest:
        raise BadInput(f"No nightly job is called '{job}'.")
    blocks: list[Block] = []
    for name in sorted(latest, key=lambda name: (list(Verdict).index(latest[name].verdict), name)):
        blocks += _job_blocks([night for night in nights if night.name == name], None if job else TREND_NIGHTS)
    back = [Link("All jobs", "/nights")] if job else []
    if not blocks:
        return Page(Document("Nightly trends", "", [Text("No night yet. Run: tidegauge nightly CONFIG.toml")], back))
    legend = "Red marks a night that failed, amber one that is unknown, and a dashed line new settings."
    return Page(Document("Nightly trends", legend, blocks, back))


def _job_blocks(nights: Sequence[NightRecord], most: int | None) -> Iterator[Block]:
    shown, name, changes_s = nights[-(most or len(nights)) :], nights[-1].name, settings_changes_s(nights)
    yield Heading(name)
    yield from simulated_label(any(night.simulated for night in shown))
    yield night_text(nights[-1])
    yield from trend_charts(shown)
    rows = [_night_row(night, has_new_settings=night.ts in changes_s) for night in reversed(shown)]
    yield Table(["night (UTC)", "verdict", "why"], rows)
    if len(shown) < len(nights):
        yield Link(f"All {count(len(nights), 'night')}", job_url(name))


def _night_row(night: NightRecord, has_new_settings: bool) -> list[str | Link]:
    when = moment(night.ts, _TIME_FORMAT)
    why = f"{_NEW_SETTINGS}. " if has_new_settings else ""
    if night.reset:
        why += "Accepted as the new baseline. "
    why += night_reason(night)
    verdict = TonedText(night.verdict, TONES[night.verdict])
    return [Link(when, run_url(night.run_id)) if night.run_id else when, verdict, why]
