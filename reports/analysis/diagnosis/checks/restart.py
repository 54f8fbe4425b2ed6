"""A process restarted, once or again and again."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import (
    SCRAPE,
    CheckContext,
    CheckResult,
    Finding,
    NotChecked,
    RuledOut,
    overlaps,
)
from reports.charts.panels import Panel
from reports.words import clock, count, listed, number, span
from telemetry.figures.fpga_server import fpga_seconds
from telemetry.records import EventCode
from telemetry.scrape.counters import has_new_start_sql

CODES = (FindingCode.RESTART, FindingCode.RESTART_LOOP)
_CAUSE_WITHIN_S = 5
_ROUTINE_UNITS = re.compile(r"user[@-]|systemd-|(serial-)?getty@|sshd?@|modprobe@")  # these come and go all day


def check(context: CheckContext) -> Iterator[CheckResult]:
    restarts = [*_of_replicas(context), *_of_fpga_server(context)]
    restarts += [
        unit for unit in _of_units(context) if not overlaps(unit.start_s, unit.end_s, restarts, _CAUSE_WITHIN_S)
    ]
    for _, own in itertools.groupby(sorted(restarts, key=lambda r: (_process(r), r.start_s)), key=_process):
        runs: list[list[Finding]] = []
        for restart in own:
            if (
                not runs
                or restart.start_s - runs[-1][-1].end_s > context.limits.loop_gap_s
                or _is_planned(context, restart)
            ):
                runs.append([])
            runs[-1].append(restart)
        for run in runs:
            yield from [_loop(context, run)] if len(run) >= context.limits.loop_restarts else run
    yield from _gone_for_good(context)
    watched = listed(context.replicas) if context.replicas else "the server" if context.follows_fpga_counters else None
    if watched:
        yield RuledOut(FindingCode.RESTART, f"the counters of {watched} never started again")
        yield RuledOut(
            FindingCode.RESTART_LOOP, f"nothing restarted {number(context.limits.loop_restarts)} times in a row"
        )
    else:
        needs = "the server's per-second log" if context.is_fpga else f"{SCRAPE}, or 'journalctl -o json'"
        yield from (NotChecked(code, needs) for code in CODES)


def _process(restart: Finding) -> tuple[str, str]:
    return restart.subject or "", restart.evidence.get("host", "")


def _named(subject: str | None) -> str:
    return f"replica {subject}" if ":" in (subject or "") else str(subject)


def _is_planned(context: CheckContext, restart: Finding) -> bool:
    return context.is_fpga and any(
        e.code in (EventCode.SWITCH_DONE, EventCode.RESTORE_DONE) and -5 < e.ts - restart.end_s < 30
        for e in context.events
    )


def _finding(context: CheckContext, subject: str, start_s: float, end_s: float, seen: str, query: str) -> Finding:
    served = context.served(start_s, end_s)
    carried = bool(served["ok"] > 4 * served["failed"]) if served["ok"] + served["failed"] else None
    if carried is None and len(context.replicas) > 1:
        others = f"FROM {context.readings} WHERE replica != ? AND output_tokens > 0 AND at_s BETWEEN ? AND ?"
        carried = True if context.db.first(others, subject, start_s, end_s) else None
    inferred = None if carried is None else "The other copy carried the load."
    if carried is False:
        inferred = f"{'For part of that time, no' if served['ok'] else 'No'} other copy carried the load."
    remedy = "If it was not planned, read the unit's journal from just before. Keep a second copy serving through it."
    if context.is_fpga:
        inferred, remedy = (
            "Every visitor was disconnected, and their pages reconnected.",
            "Restart it when few are connected.",
        )
    elif carried is not None and served["ok"] + served["failed"]:
        seen += f" Meanwhile {count(served['ok'], 'request')} succeeded and {number(served['failed'])} failed."
    return Finding(
        code=FindingCode.RESTART,
        start_s=start_s,
        end_s=end_s,
        subject=subject,
        stories=("service",),
        rank=50,
        title=f"{_named(subject)} restarted, taking {span(end_s - start_s)}",
        observed=seen,
        inferred=inferred,
        remedy=remedy,
        evidence={"others_carried_load": None if context.is_fpga else carried, **served},
        query=query,
        chart=Panel.CONCURRENCY if context.is_fpga else Panel.LOAD,
    )


def _of_replicas(context: CheckContext) -> Iterator[Finding]:
    rows = context.db.rows(
        f"""SELECT replica, at_s, lag(at_s) OVER w AS before_s, run_id != lag(run_id) OVER w AS unwatched
            FROM {context.readings} WINDOW w AS (PARTITION BY replica ORDER BY at_s)
            QUALIFY {has_new_start_sql("w")} OR (restarted AND (NOT unwatched OR process_started_s IS NULL))
            ORDER BY at_s, replica"""
    )
    for row in rows:
        replica, start_s, end_s = row["replica"], min(row["before_s"] + 0.5, row["at_s"]), row["at_s"]
        seen = f"It last answered at {clock(row['before_s'])}, and was back at {clock(end_s)} with new counters."
        columns = "ts, replica, healthy, process_started_s, output_tokens_total"
        query = f"SELECT {columns} {context.where('samples', start_s, end_s)} ORDER BY replica, ts"
        finding = _finding(context, replica, start_s, end_s, seen, query)
        yield replace(finding, title=f"{_named(replica)} restarted between two runs") if row["unwatched"] else finding


def _gone_for_good(context: CheckContext) -> Iterator[Finding]:
    for row in context.db.rows(
        f"""SELECT replica, epoch(max(ts) FILTER (healthy)) AS up_s, epoch(max(ts) FILTER (NOT healthy)) AS end_s
            FROM {context.scope.table("samples")} GROUP BY replica HAVING end_s - up_s > {_CAUSE_WITHIN_S} ORDER BY 1"""
    ):
        replica, start_s, end_s = row["replica"], row["up_s"] + 0.5, row["end_s"]
        seen = f"It last passed its health check at {clock(row['up_s'])}, and was still failing it when the data ends."
        query = f"SELECT ts, replica, healthy, error {context.where('samples', start_s, end_s)} ORDER BY replica, ts"
        finding = _finding(context, replica, start_s, end_s, seen, query)
        title = f"{_named(replica)} went down, and was not back {span(end_s - start_s)} later"
        yield replace(finding, title=title, evidence=finding.evidence | {"came_back": False})


def _of_fpga_server(context: CheckContext) -> Iterator[Finding]:
    for row in context.db.rows(
        f"SELECT epoch(ts) AS at_s, span_s FROM {fpga_seconds(context.scope)} WHERE restarted ORDER BY ts"
    ):
        start_s, end_s = row["at_s"] - row["span_s"], row["at_s"]
        seen = f"Its counters fell back to zero between {clock(start_s)} and {clock(end_s)}."
        query = (
            f"SELECT ts, inferences_total, connections, uptime_s "
            f"{context.where('fpga_samples', start_s, end_s)} ORDER BY ts"
        )
        yield _finding(context, "the chat server", start_s, end_s, seen, query)


def _of_units(context: CheckContext) -> Iterator[Finding]:
    stopped: dict[tuple[str, str], float] = {}
    for event in context.events:
        unit, code, host = event.subject or "", event.code, event.source.removeprefix("systemd").strip()
        if (
            code in (EventCode.UNIT_STOPPED, EventCode.UNIT_EXITED)
            and unit.endswith(".service")
            and not _ROUTINE_UNITS.match(unit)
        ):
            stopped.setdefault((host, unit), event.ts)
        elif code in (EventCode.UNIT_STARTED, EventCode.UNIT_FAILED) and (host, unit) in stopped:
            start_s, end_s, started = stopped.pop((host, unit)), event.ts, code == EventCode.UNIT_STARTED
            then = f"started it at {clock(end_s)}. Loading a model takes longer" if started else "could not start it"
            seen = f"systemd{f' on {host}' if host else ''} saw it stop at {clock(start_s)}, and {then}."
            query = f"SELECT ts, source, subject, text {context.where('events', start_s, end_s)} ORDER BY ts"
            finding = _finding(context, unit, start_s, end_s, seen, query)
            title = finding.title if started else f"{unit} failed to start"
            yield replace(finding, title=title, evidence=finding.evidence | {"host": host})


def _loop(context: CheckContext, restarts: list[Finding]) -> Finding:
    start_s, end_s, subject = restarts[0].start_s, restarts[-1].end_s, restarts[0].subject
    stopped: Counter[str] = Counter()
    started: Counter[str] = Counter()
    for restart in restarts:
        near = [event for event in context.events if abs(event.ts - restart.start_s) <= _CAUSE_WITHIN_S]
        stopped.update(
            dict.fromkeys(
                (e.subject or "" for e in near if e.code in (EventCode.UNIT_STOPPED, EventCode.UNIT_EXITED)), 1
            )
        )
        started.update(dict.fromkeys((e.subject or "" for e in near if e.code == EventCode.UNIT_STARTED), 1))
    unit = subject if subject in stopped else next((name for name, _ in stopped.most_common()), None)
    suspects = [name for name, times in started.most_common() if name != unit and times >= len(restarts) - 1]
    observed = (
        f"It restarted {len(restarts)} times, about every "
        f"{span((restarts[-1].start_s - start_s) / max(1, len(restarts) - 1))}."
    )
    inferred = "Something keeps stopping it: a watchdog, a conflicting unit or a crash."
    remedy = "Import 'journalctl -o json' from that host to name the unit. Disable it with 'systemctl disable --now'."
    if suspects:
        observed += f" Each time {unit or 'it'} stopped, {listed(suspects)} had just started."
        inferred = f"Starting {listed(suspects)} stops it, as a watchdog and a Conflicts= line would."
        remedy = (
            f"Run 'systemctl disable --now' on {listed(suspects)} and any timer of theirs. "
            f"Stopping is not enough: enabled units come back."
        )
    elif unit:
        observed += f" The unit is {unit}."
        remedy = f"Read the journal of {unit} before each stop. Disable any watchdog with 'systemctl disable --now'."
    table = "events" if unit else "fpga_samples" if context.is_fpga else "samples"
    return Finding(
        code=FindingCode.RESTART_LOOP,
        start_s=start_s,
        end_s=end_s,
        subject=subject,
        stories=("service",),
        rank=95,
        chart=restarts[0].chart,
        title=f"{_named(subject)} restarted {len(restarts)} times in {span(end_s - start_s)}",
        observed=observed,
        inferred=inferred,
        remedy=remedy,
        evidence={"restarts": len(restarts), "unit": unit, "started_before_each": suspects},
        query=f"SELECT * {context.where(table, start_s, end_s, _CAUSE_WITHIN_S)} ORDER BY ts",
    )
