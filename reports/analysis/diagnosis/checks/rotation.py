"""The FPGA's model swap, which stops every visitor at once."""

import re
from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, overlaps, ruled_out_if
from reports.analysis.diagnosis.thresholds import SAME_MOMENT_S
from telemetry.figures.fpga_server import fpga_seconds
from telemetry.figures.series import extent
from telemetry.records import Event, EventCode

_LONGEST_S = 90  # it polls the board for 30 s at most
_NAMED_WITHIN_S = 30  # of a restart
# The rotation script's own words for how an activation went.
_HEALTH = re.compile(r"health_rc=(\d+)(.*)")
_PORT_DOWN = "=DOWN"


class RotationSign(StrEnum):
    LOGGED = "logged"
    LOGGED_START_ONLY = "logged_start_only"
    NEW_NAME = "new_name"


class RotationFailure(StrEnum):
    PORT_DOWN = "port_down"
    UNREACHABLE = "unreachable"
    BAD_HEALTH = "bad_health"
    OVERDUE = "overdue"


class Rotation(Struct):
    seen_by: RotationSign
    phases_s: dict[str, float]
    failed_activation: bool
    failure: RotationFailure | None
    health: str | None  # as logged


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
        failure = RotationFailure.OVERDUE if span_s[1] - opening.ts > _LONGEST_S else None
        found.append(_finding(context, opening.ts, span_s[1], opening.subject, RotationSign.LOGGED_START_ONLY, failure))
    yield from found
    yield from (finding for finding in _from_stats(context) if not overlaps(finding.start_s, finding.end_s, found, 30))
    is_named = context.follows_fpga_counters and context.has("fpga_samples", "model IS NOT NULL")
    never_restarted = is_named and not context.db.exists(f"FROM {fpga_seconds(context.scope)} WHERE restarted")
    is_known = never_restarted or context.has("events", "source = 'rotation'")
    yield ruled_out_if(is_known, FindingCode.ROTATION, Need.ROTATION_LOG)


def _restart_between(context: CheckContext, from_s: float, to_s: float) -> tuple[float, float] | None:
    """When the server went down, and when it was back, if that was between those times."""
    restarts = context.db.tuples(
        f"SELECT epoch(ts) - span_s, epoch(ts) AS up_s FROM {fpga_seconds(context.scope)} "
        f"WHERE restarted AND up_s BETWEEN {from_s} AND {to_s} ORDER BY ts"
    )
    return next(((down_s, up_s) for down_s, up_s in restarts), None)


def _phases(context: CheckContext, start_s: float, end_s: float) -> dict[str, float]:
    if not (restart := _restart_between(context, start_s, end_s + 5)):
        return {}
    down_s, up_s = max(start_s, restart[0]), min(end_s, restart[1])
    phases = {"board away": down_s - start_s, "chat server restart": up_s - down_s, "settling": end_s - up_s}
    return {name: round(seconds, 3) for name, seconds in phases.items() if seconds > 0}


def _finding(
    context: CheckContext,
    start_s: float,
    end_s: float,
    model: str | None,
    sign: RotationSign,
    failure: RotationFailure | None = None,
    health: str | None = None,
) -> Finding:
    table = "fpga_samples" if sign is RotationSign.NEW_NAME else "events"
    query = context.evidence("*", table, start_s, end_s)
    facts = Rotation(sign, _phases(context, start_s, end_s), failure is not None, failure, health)
    return Finding(FindingCode.ROTATION, start_s, end_s, facts, query, model or "the default model")


def _from_events(context: CheckContext, opening: Event, done: Event) -> Finding:
    health, failure = _HEALTH.search(done.text), None
    if done.code == EventCode.RESTORE_DONE:
        failure = RotationFailure.PORT_DOWN if _PORT_DOWN in done.text else None
    elif not health or health[1] != "0":
        failure = RotationFailure.BAD_HEALTH if health else RotationFailure.UNREACHABLE
    return _finding(context, opening.ts, done.ts, done.subject, RotationSign.LOGGED, failure, health and health[0])


def _from_stats(context: CheckContext) -> Iterator[Finding]:
    """`stats` names the new model late, and forgets it after 90 s, so a change counts only just after a restart."""
    changes = context.db.tuples(
        f"""SELECT epoch(ts), model FROM {context.scope.table("fpga_samples")} WHERE model IS NOT NULL
            QUALIFY model != lag(model) OVER (ORDER BY ts) AND uptime_s < {_NAMED_WITHIN_S} ORDER BY ts"""
    )
    outages = context.timeline.outages
    for at_s, model in changes:
        # The server's log and its frames are written apart, so either may be the first to show the restart.
        if restart := _restart_between(context, at_s - _NAMED_WITHIN_S, at_s + SAME_MOMENT_S):
            down_s, _ = restart
            outage = next((one for one in outages if one.start_s <= down_s + 2 <= one.end_s + 5), None)
            start_s, end_s = (outage.start_s, outage.end_s) if outage else (down_s, at_s)
            yield _finding(context, start_s, end_s, model, RotationSign.NEW_NAME)
