"""A host is running out of memory. On a GB10 the GPU shares it, and exhaustion can hang the machine."""

from collections.abc import Iterator

from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Ground, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, NotChecked, RuledOut
from telemetry.records import EventCode
from telemetry.scrape.counters import gap_s
from telemetry.signals import SWAP_FREE, SWAP_TOTAL
from telemetry.sql import quote

_APART_S, _KILLS_APART_S = 60, 1800


class LowMemory(Struct):
    available_gib: float
    available_share: float
    swap_used_gib: float | None


class OomKills(Struct):
    kills: int
    first_line: str


class RefusedMemory(Struct):
    lines: int
    first_line: str


def check(context: CheckContext) -> Iterator[CheckResult]:
    if context.is_fpga:
        return
    yield from _oom_kills(context)
    yield from _refusals(context)
    readings = f"""SELECT replica AS subject, epoch(ts) AS at_s, memory_available_bytes / 2**30 AS gib,
        memory_available_bytes / nullif(memory_total_bytes, 0) AS share,
        ({SWAP_TOTAL.sql} - {SWAP_FREE.sql}) / 2**30 AS swapped_gib FROM {context.scope.table("samples")}"""
    lowest_gib, lowest_share = context.db.values(f"SELECT arg_min(gib, share), min(share) FROM ({readings})")
    if lowest_share is None:
        yield NotChecked(FindingCode.MEMORY_PRESSURE, Need.NODE_EXPORTER)
        return
    short = f"FROM ({readings}) WHERE share < {context.limits.memory_share}"
    aggregates = ("round(min(gib), 2)", "min(share)", "round(max(swapped_gib), 2)")
    for stretch in context.stretches(short, max(_APART_S, gap_s(context.step_s)), *aggregates):
        yield Finding(
            code=FindingCode.MEMORY_PRESSURE,
            start_s=stretch.start_s,
            end_s=stretch.end_s,
            subject=stretch.subject,
            facts=LowMemory(*stretch.aggregates),
            query=(
                f"SELECT ts, replica, memory_available_bytes / 2**30 AS gib "
                f"{context.where('samples', stretch.start_s, stretch.end_s)} AND gib NOT NULL ORDER BY replica, ts"
            ),
        )
    yield RuledOut(FindingCode.MEMORY_PRESSURE, Ground.MEMORY_HAD_ROOM, (lowest_gib, lowest_share))


def _oom_kills(context: CheckContext) -> Iterator[Finding]:
    """The kernel and systemd may each write a line for one kill."""
    is_kill = f"code = {quote(EventCode.OOM_KILL)}"
    kills = f"SELECT subject, epoch(ts) AS at_s, source, text FROM {context.scope.table('events')} WHERE {is_kill}"
    count = "greatest(count_if(source LIKE 'kernel%'), count_if(source NOT LIKE 'kernel%'))"
    for stretch in context.stretches(kills, _KILLS_APART_S, count, "arg_min(text, at_s)"):
        where = context.where("events", stretch.start_s, stretch.end_s)
        yield Finding(
            code=FindingCode.MEMORY_PRESSURE,
            start_s=stretch.start_s,
            end_s=stretch.end_s,
            subject=stretch.subject,
            facts=OomKills(int(stretch.aggregates[0]), str(stretch.aggregates[1])),
            query=f"SELECT ts, subject, text {where} AND {is_kill} ORDER BY ts",
        )


def _refusals(context: CheckContext) -> Iterator[Finding]:
    """A few such lines are usual while a model loads, so they count only if they go on."""
    is_short = f"code = {quote(EventCode.MEMORY_SHORT)}"
    lines = f"SELECT subject, epoch(ts) AS at_s, text FROM {context.scope.table('events')} WHERE {is_short}"
    for stretch in context.stretches(lines, _APART_S, "count(*)", "arg_min(text, at_s)"):
        if stretch.end_s - stretch.start_s >= _APART_S:
            where = context.where("events", stretch.start_s, stretch.end_s)
            yield Finding(
                code=FindingCode.MEMORY_PRESSURE,
                start_s=stretch.start_s,
                end_s=stretch.end_s,
                subject=stretch.subject,
                facts=RefusedMemory(int(stretch.aggregates[0]), str(stretch.aggregates[1])),
                query=f"SELECT ts, subject, text {where} AND {is_short} ORDER BY ts",
            )
