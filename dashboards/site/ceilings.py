"""Every ceiling, with its headroom."""

from dashboards.site.page import Page, run_link
from dashboards.site.recent import RecentDays, real_traffic
from reports.analysis.capacity.stored import stored_ceiling
from reports.blocks import Block, Document, Heading, Link, Table, Text, TonedText
from reports.charts.results import ceiling_charts
from reports.documents.ceiling import ceiling_level
from reports.documents.phrases import TONES, simulated_label
from reports.words import moment
from telemetry.records import RunSource
from telemetry.store.access import list_runs
from telemetry.store.db import Db

_CHARTED_TARGETS = 4


def ceilings_page(db: Db, recent: RecentDays) -> Page:
    runs = list_runs(db)
    ceilings = [stored_ceiling(db, run) for run in runs if run.source is RunSource.CEILING]
    if not ceilings:
        return Page(
            Document("Ceilings", "", [Text("No ceiling yet. Find one with: tidegauge ceiling SCENARIO --target URL")])
        )
    rows: list[list[str | Link]] = []
    for ceiling in ceilings:
        run = ceiling.run
        room = recent.headroom_tile(ceiling, real_traffic(runs, run.target))
        traffic_name = f"{run.scenario} (simulated)" if run.simulated else f"{run.scenario}"
        level = TonedText(ceiling_level(ceiling), TONES[ceiling.verdict])
        facts = [
            ", ".join(run.known_settings.slo) or "none",
            traffic_name,
            run.target or "",
            moment(run.began_s, "%Y-%m-%d %H:%M"),
        ]
        rows.append([run_link(run), level, TonedText(room.value, room.tone), *facts, room.note])
    blocks: list[Block] = [Table(["run", "ceiling", "headroom", "SLO", "traffic", "target", "when (UTC)", ""], rows)]
    latest = {ceiling.run.target: ceiling for ceiling in reversed(ceilings)}
    for ceiling in sorted(latest.values(), key=lambda ceiling: -ceiling.run.began_s)[:_CHARTED_TARGETS]:
        blocks += [Heading(f"The latest on {ceiling.run.target}"), *simulated_label(ceiling.run.simulated)]
        blocks += [run_link(ceiling.run, "Its steps: "), *ceiling_charts({"": ceiling})]
    note = "Headroom is over the busiest 30 s in all of the target's recorded and imported traffic."
    return Page(Document("Ceilings", note, blocks), is_pending=recent.is_pending)
