"""The FPGA's model swap, which stops every visitor at once."""

import re
from collections.abc import Iterator
from dataclasses import replace

from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import CheckContext, CheckResult, Finding, NotChecked, RuledOut, overlaps
from reports.charts.panels import Panel
from reports.words import listed, span
from telemetry.figures.fpga_server import fpga_seconds
from telemetry.figures.outages import outages
from telemetry.figures.series import extent
from telemetry.records import Event, EventCode

CODES = (FindingCode.ROTATION,)
_LONGEST_S = 90  # it polls the board for 30 s at most
_REMEDY = (
    "Rotate less often, or when few are connected. Most of the wall is not the FPGA's reload, "
    "so shorten the other steps."
)


def check(context: CheckContext) -> Iterator[CheckResult]:
    if not context.is_fpga:
        return
    found, opening = [], None
    for event in context.events:
        if event.code in (EventCode.SWITCH_START, EventCode.RESTORE_START):
            opening = event
        elif event.code in (EventCode.SWITCH_DONE, EventCode.RESTORE_DONE) and opening:
            found.append(_from_events(context, opening, event))
            opening = None
    if opening and (span_s := extent(context.db, context.scope)):
        found.append(_unfinished(context, opening, span_s[1]))
    yield from found
    yield from (finding for finding in _from_stats(context) if not overlaps(finding.start_s, finding.end_s, found, 30))
    if context.has("events", "source = 'rotation'"):
        yield RuledOut(FindingCode.ROTATION, "the rotation log shows no switch")
    elif (
        context.follows_fpga_counters
        and context.has("fpga_samples", "model IS NOT NULL")
        and not context.db.first(f"FROM {fpga_seconds(context.scope)} WHERE restarted")
    ):
        yield RuledOut(FindingCode.ROTATION, "a rotation restarts the server, and it never restarted")
    else:
        yield NotChecked(FindingCode.ROTATION, "the rotation's event log")


def _phases(context: CheckContext, start_s: float, end_s: float) -> dict[str, float]:
    restart = context.db.first(
        f"SELECT epoch(ts) AS up_s, up_s - span_s AS down_s FROM {fpga_seconds(context.scope)} "
        f"WHERE restarted AND up_s BETWEEN {start_s} AND {end_s + 5} ORDER BY ts"
    )
    if restart is None:
        return {}
    down_s, up_s = max(start_s, restart["down_s"]), min(end_s, restart["up_s"])
    phases = {"board away": down_s - start_s, "chat server restart": up_s - down_s, "settling": end_s - up_s}
    return {name: round(seconds, 3) for name, seconds in phases.items() if seconds > 0}


def _finding(
    context: CheckContext, start_s: float, end_s: float, model: str, seen: str, failure: str | None, table: str
) -> Finding:
    phases = _phases(context, start_s, end_s)
    if phases:
        seen += f" Its phases: {listed([f'{name} {span(seconds)}' for name, seconds in phases.items()])}."
    return Finding(
        code=FindingCode.ROTATION,
        start_s=start_s,
        end_s=end_s,
        subject=model,
        stories=("service",),
        rank=100,
        chart=Panel.OUTCOMES,
        title=f"the rotation to {model} {'failed after' if failure else 'took'} {span(end_s - start_s)}",
        observed=f"{seen} {failure}" if failure else seen,
        inferred="The board was probably left without a working model."
        if failure
        else "The board holds one model, so every visitor waited at the same time.",
        remedy="Make the rotation fall back to the last good model when its health check fails."
        if failure
        else _REMEDY,
        evidence={"phases_s": phases, "failed_activation": failure is not None},
        query=f"SELECT * {context.where(table, start_s, end_s)} ORDER BY ts",
    )


def _from_events(context: CheckContext, opening: Event, done: Event) -> Finding:
    health = re.search(r"health_rc=(\d+)(.*)", done.text)
    failure = None
    if done.code == EventCode.RESTORE_DONE:
        failure = "The board's port stayed down." if "=DOWN" in done.text else None
    elif not health or health[1] != "0":
        failure = f"The activation failed: {health[0] if health else 'the board was unreachable'}."
    seen = "The rotation log shows its start and its end, by another machine's clock."
    return _finding(context, opening.ts, done.ts, done.subject or "the default model", seen, failure, "events")


def _unfinished(context: CheckContext, opening: Event, end_s: float) -> Finding:
    start_s, model = opening.ts, opening.subject or "the default model"
    failure = "It should have ended long before." if end_s - start_s > _LONGEST_S else None
    finding = _finding(
        context, start_s, end_s, model, "The rotation log shows its start, and no end.", failure, "events"
    )
    return replace(finding, title=f"the rotation to {model} had not ended after {span(end_s - start_s)}")


def _from_stats(context: CheckContext) -> Iterator[Finding]:
    """`stats` names the new model late, and forgets it after 90 s, so a change counts only just after a restart."""
    seconds = fpga_seconds(context.scope)
    changes = context.db.rows(
        f"""SELECT epoch(ts) AS at_s, model FROM {context.scope.table("fpga_samples")} WHERE model IS NOT NULL
            QUALIFY model != lag(model) OVER (ORDER BY ts) AND uptime_s < 30 ORDER BY ts"""
    )
    walls = outages(context.db, context.scope) if changes else []
    for change in changes:
        restart = context.db.first(
            f"SELECT epoch(ts) - span_s AS down_s FROM {seconds} WHERE restarted "
            f"AND epoch(ts) BETWEEN {change['at_s'] - 30} AND {change['at_s']}"
        )
        if restart:
            wall = next((wall for wall in walls if wall.start_s <= restart["down_s"] + 2 <= wall.end_s + 5), None)
            start_s, end_s = (wall.start_s, wall.end_s) if wall else (restart["down_s"], change["at_s"])
            seen = "The server restarted, and its stats then named another model."
            yield _finding(context, start_s, end_s, change["model"], seen, None, "fpga_samples")
