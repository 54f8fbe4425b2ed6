"""A process restarted, once or again and again."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Ground, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, NotChecked, RuledOut, overlaps
from telemetry.figures.fpga_server import fpga_seconds
from telemetry.records import EventCode
from telemetry.scrape.counters import has_new_start_sql

_CAUSE_WITHIN_S = 5
_ROUTINE_UNITS = re.compile(r"user[@-]|systemd-|(serial-)?getty@|sshd?@|modprobe@")  # these come and go all day
_STOPS = (EventCode.UNIT_STOPPED, EventCode.UNIT_EXITED)


class RestartSign(StrEnum):
    NEW_COUNTERS = "new_counters"
    BETWEEN_RUNS = "between_runs"
    FAILING_HEALTH = "failing_health"
    FPGA_COUNTERS = "fpga_counters"
    UNIT_STARTED = "unit_started"
    UNIT_FAILED = "unit_failed"
    NO_REQUESTS = "no_requests"  # a replica that usually serves took none


class Restart(Struct, kw_only=True):
    seen_by: RestartSign
    others_carried_load: bool | None
    ok: int
    failed: int
    came_back: bool = True
    last_up_s: float | None = None
    host: str = ""


class RestartLoop(Struct):
    restarts: int
    every_s: float
    unit: str | None
    started_before_each: list[str]


class _Seen(NamedTuple):
    subject: str
    host: str
    start_s: float
    end_s: float
    sign: RestartSign
    last_up_s: float | None = None


def check(context: CheckContext) -> Iterator[CheckResult]:
    seen = [*_of_replicas(context), *_of_fpga_server(context)]
    seen += [unit for unit in _of_units(context) if not overlaps(unit.start_s, unit.end_s, seen, _CAUSE_WITHIN_S)]
    for _, own in itertools.groupby(sorted(seen, key=lambda one: one[:3]), key=lambda one: one[:2]):
        runs: list[list[_Seen]] = []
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
    yield from (_finding(context, gone) for gone in _gone_for_good(context))
    if context.replicas or context.follows_fpga_counters:
        yield RuledOut(FindingCode.RESTART, Ground.COUNTERS_KEPT)
        yield RuledOut(FindingCode.RESTART_LOOP, Ground.NO_LOOP)
    else:
        need = Need.FPGA_LOG if context.is_fpga else Need.READINGS_OR_JOURNAL
        yield from (NotChecked(code, need) for code in (FindingCode.RESTART, FindingCode.RESTART_LOOP))


def _is_planned(context: CheckContext, restart: _Seen) -> bool:
    return context.is_fpga and any(
        e.code in (EventCode.SWITCH_DONE, EventCode.RESTORE_DONE) and -5 < e.ts - restart.end_s < 30
        for e in context.events
    )


def _finding(context: CheckContext, seen: _Seen) -> Finding:
    subject, host, start_s, end_s, sign, last_up_s = seen
    served = context.served(start_s, end_s)
    carried = served.ok > 4 * served.failed if served.ok + served.failed else None
    if carried is None and len(context.replicas) > 1:
        others = f"FROM {context.readings} WHERE replica != ? AND output_tokens > 0 AND at_s BETWEEN ? AND ?"
        carried = context.db.exists(others, subject, start_s, end_s) or None
    facts = Restart(
        seen_by=sign,
        others_carried_load=None if context.is_fpga else carried,
        ok=served.ok,
        failed=served.failed,
        came_back=sign not in (RestartSign.FAILING_HEALTH, RestartSign.UNIT_FAILED),
        last_up_s=last_up_s,
        host=host,
    )
    columns, table, order = "ts, replica, healthy, process_started_s, output_tokens_total", "samples", "replica, ts"
    if sign is RestartSign.FAILING_HEALTH:
        columns = "ts, replica, healthy, error"
    elif sign is RestartSign.FPGA_COUNTERS:
        columns, table, order = "ts, inferences_total, connections, uptime_s", "fpga_samples", "ts"
    elif sign in (RestartSign.UNIT_STARTED, RestartSign.UNIT_FAILED):
        columns, table, order = "ts, source, subject, text", "events", "ts"
    query = f"SELECT {columns} {context.where(table, start_s, end_s)} ORDER BY {order}"
    return Finding(code=FindingCode.RESTART, start_s=start_s, end_s=end_s, subject=subject, facts=facts, query=query)


def _of_replicas(context: CheckContext) -> Iterator[_Seen]:
    for replica, at_s, before_s, unwatched in context.db.tuples(
        f"""SELECT replica, at_s, lag(at_s) OVER w, run_id != lag(run_id) OVER w AS unwatched
            FROM {context.readings} WINDOW w AS (PARTITION BY replica ORDER BY at_s)
            QUALIFY {has_new_start_sql("w")} OR (restarted AND (NOT unwatched OR process_started_s IS NULL))
            ORDER BY at_s, replica"""
    ):
        sign = RestartSign.BETWEEN_RUNS if unwatched else RestartSign.NEW_COUNTERS
        yield _Seen(replica, "", min(before_s + 0.5, at_s), at_s, sign, before_s)


def _gone_for_good(context: CheckContext) -> Iterator[_Seen]:
    for replica, up_s, end_s in context.db.tuples(
        f"""SELECT replica, epoch(max(ts) FILTER (healthy)) AS up_s, epoch(max(ts) FILTER (NOT healthy)) AS end_s
            FROM {context.scope.table("samples")} GROUP BY replica HAVING end_s - up_s > {_CAUSE_WITHIN_S} ORDER BY 1"""
    ):
        yield _Seen(replica, "", up_s + 0.5, end_s, RestartSign.FAILING_HEALTH, up_s)


def _of_fpga_server(context: CheckContext) -> Iterator[_Seen]:
    for at_s, span_s in context.db.tuples(
        f"SELECT epoch(ts), span_s FROM {fpga_seconds(context.scope)} WHERE restarted ORDER BY ts"
    ):
        yield _Seen("the chat server", "", at_s - span_s, at_s, RestartSign.FPGA_COUNTERS)


def _of_units(context: CheckContext) -> Iterator[_Seen]:
    stopped: dict[tuple[str, str], float] = {}
    for event in context.events:
        unit, code, host = event.subject or "", event.code, event.source.partition(" ")[2]
        if code in _STOPS and unit.endswith(".service") and not _ROUTINE_UNITS.match(unit):
            stopped.setdefault((host, unit), event.ts)
        elif code in (EventCode.UNIT_STARTED, EventCode.UNIT_FAILED) and (host, unit) in stopped:
            sign = RestartSign.UNIT_STARTED if code == EventCode.UNIT_STARTED else RestartSign.UNIT_FAILED
            yield _Seen(unit, host, stopped.pop((host, unit)), event.ts, sign)


def _loop(context: CheckContext, restarts: list[_Seen]) -> Finding:
    start_s, end_s, subject = restarts[0].start_s, restarts[-1].end_s, restarts[0].subject
    stopped: Counter[str] = Counter()
    started: Counter[str] = Counter()
    for restart in restarts:
        near = [event for event in context.events if abs(event.ts - restart.start_s) <= _CAUSE_WITHIN_S]
        stopped.update(dict.fromkeys((e.subject or "" for e in near if e.code in _STOPS), 1))
        started.update(dict.fromkeys((e.subject or "" for e in near if e.code == EventCode.UNIT_STARTED), 1))
    unit = subject if subject in stopped else next((name for name, _ in stopped.most_common()), None)
    suspects = [name for name, times in started.most_common() if name != unit and times >= len(restarts) - 1]
    table = "events" if unit else "fpga_samples" if context.is_fpga else "samples"
    return Finding(
        code=FindingCode.RESTART_LOOP,
        start_s=start_s,
        end_s=end_s,
        subject=subject,
        facts=RestartLoop(len(restarts), (restarts[-1].start_s - start_s) / max(1, len(restarts) - 1), unit, suspects),
        query=f"SELECT * {context.where(table, start_s, end_s, _CAUSE_WITHIN_S)} ORDER BY ts",
    )
