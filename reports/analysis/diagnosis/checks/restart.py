"""A process restarted, once or again and again."""

import itertools
from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from reports.analysis.diagnosis.checks.restart_signs import (
    SERVER_STATES,
    STOPS,
    HostFate,
    ObservedRestart,
    RestartSign,
    observed_restarts,
)
from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, ruled_out_if
from reports.analysis.diagnosis.thresholds import SAME_MOMENT_S
from telemetry.records import EventCode

# Each may lead to the next, so the earliest in this list is told as the cause.
_KILLERS = (EventCode.GPU_XID, EventCode.OOM_KILL, EventCode.MEMORY_SHORT, EventCode.SERVER_DIED)
_KILLED_WITHIN_S = 60
_FROM_EVENTS = (RestartSign.SERVER_LOG, RestartSign.UNIT_STARTED, RestartSign.UNIT_FAILED, RestartSign.HOST_JOURNAL)


class Restart(Struct, kw_only=True):
    seen_by: RestartSign
    others_carried_load: bool | None
    ok: int
    failed: int
    came_back: bool = True
    last_up_s: float | None = None
    host: str = ""
    host_fate: HostFate | None = None
    killed_by: str | None = None  # a line of a log


class RestartLoop(Struct):
    restarts: int
    every_s: float
    unit: str | None
    started_before_each: list[str]
    killed_by: str | None
    host_fate: HostFate | None  # if it was the same each time


def check(context: CheckContext) -> Iterator[CheckResult]:
    restarts = sorted(observed_restarts(context), key=lambda one: (_server_of(one), one.start_s))
    gone = [one for one in restarts if one.sign is RestartSign.FAILING_HEALTH]
    for _, own in itertools.groupby((one for one in restarts if one not in gone), key=_server_of):
        runs: list[list[ObservedRestart]] = []
        for restart in own:
            is_apart = not runs or restart.start_s - runs[-1][-1].end_s > context.limits.loop_gap_s
            if is_apart or _is_planned(context, restart):
                runs.append([])
            runs[-1].append(restart)
        for run in runs:
            if len(run) >= context.limits.loop_restarts:
                yield _loop(context, run)
            else:
                yield from (_finding(context, restart) for restart in run)
    yield from (_finding(context, one) for one in gone)
    is_known = context.follows_fpga_counters or context.replicas or context.events_of(*SERVER_STATES)
    need = Need.FPGA_LOG if context.is_fpga else Need.READINGS_OR_JOURNAL
    yield from (ruled_out_if(is_known, code, need) for code in (FindingCode.RESTART, FindingCode.RESTART_LOOP))


def _server_of(restart: ObservedRestart) -> tuple[str, str]:
    """Two hosts may have units of one name."""
    return restart.subject, restart.host if restart.subject.endswith(".service") else ""


def _is_planned(context: CheckContext, restart: ObservedRestart) -> bool:
    return context.is_fpga and any(
        e.code in (EventCode.SWITCH_DONE, EventCode.RESTORE_DONE) and -5 < e.ts - restart.end_s < 30
        for e in context.events
    )


def _finding(context: CheckContext, restart: ObservedRestart) -> Finding:
    subject, start_s, end_s, sign = restart.subject, restart.start_s, restart.end_s, restart.sign
    served = context.served(start_s, end_s)
    carried = served.ok > 4 * served.failed if served.ok + served.failed else None
    if carried is None and len(context.replicas) > 1:
        others = f"FROM {context.growth} WHERE replica != ? AND output_tokens > 0 AND at_s BETWEEN ? AND ?"
        carried = context.db.exists(others, subject, start_s, end_s) or None
    facts = Restart(
        seen_by=sign,
        others_carried_load=None if context.is_fpga else carried,
        ok=served.ok,
        failed=served.failed,
        came_back=restart.came_back,
        last_up_s=restart.last_up_s,
        host=restart.host,
        host_fate=restart.host_fate,
        killed_by=_killed_by(context, restart),
    )
    columns, table, order = "ts, replica, healthy, process_started_s, output_tokens_total", "samples", "replica, ts"
    if sign is RestartSign.FAILING_HEALTH:
        columns = "ts, replica, healthy, error"
    elif sign is RestartSign.FPGA_COUNTERS:
        columns, table, order = "ts, inferences_total, connections, uptime_s", "fpga_samples", "ts"
    elif sign is RestartSign.HOST_BOOT_TIME:
        columns = "ts, replica, error, other_signals"
    elif sign in _FROM_EVENTS:
        columns, table, order = "ts, source, subject, text", "events", "ts"
    query = context.evidence(columns, table, start_s, end_s, order)
    return Finding(FindingCode.RESTART, start_s, end_s, facts, query, subject)


def _killed_by(context: CheckContext, restart: ObservedRestart) -> str | None:
    """A line from just before it went down. It may have gone down at any time until the next reading was due."""
    until_s = min(restart.start_s + SAME_MOMENT_S + context.step_s, restart.end_s + 1)
    near = [e for e in context.events_of(*_KILLERS) if restart.start_s - _KILLED_WITHIN_S <= e.ts <= until_s]
    replica = context.replica_on(restart.subject)
    own = [e for e in near if not replica or context.replica_on(e.subject or "") in (None, replica)]
    return min(own, key=lambda event: _KILLERS.index(EventCode(event.code))).text if own else None


def _loop(context: CheckContext, restarts: list[ObservedRestart]) -> Finding:
    start_s, end_s, subject = restarts[0].start_s, restarts[-1].end_s, restarts[0].subject
    stopped: Counter[str] = Counter()
    started: Counter[str] = Counter()
    of_units, fates = context.events_of(*STOPS, EventCode.UNIT_STARTED), {restart.host_fate for restart in restarts}
    for restart in restarts:
        near = [event for event in of_units if abs(event.ts - restart.start_s) <= SAME_MOMENT_S]
        stopped.update(dict.fromkeys((e.subject or "" for e in near if e.code in STOPS), 1))
        started.update(dict.fromkeys((e.subject or "" for e in near if e.code == EventCode.UNIT_STARTED), 1))
    unit = subject if subject in stopped else next((name for name, _ in stopped.most_common()), None)
    suspects = [name for name, times in started.most_common() if name != unit and times >= len(restarts) - 1]
    every_s = (restarts[-1].start_s - start_s) / max(1, len(restarts) - 1)
    fate = fates.pop() if len(fates) == 1 else None
    facts = RestartLoop(len(restarts), every_s, unit, suspects, _killed_by(context, restarts[-1]), fate)
    if unit or restarts[0].sign in _FROM_EVENTS:
        table = "events"
    elif context.is_fpga:
        table = "fpga_samples"
    else:
        table = "samples"
    query = context.evidence("*", table, start_s, end_s, margin_s=SAME_MOMENT_S)
    spells_s = [(restart.start_s, restart.end_s) for restart in restarts]
    return Finding(FindingCode.RESTART_LOOP, start_s, end_s, facts, query, subject, spells_s)
