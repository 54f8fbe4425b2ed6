"""A host is running out of memory. On a GB10 the GPU shares it, and exhaustion can hang the machine."""

from collections.abc import Iterator

from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, NotChecked, RuledOut
from telemetry.figures.stretches import Stretch
from telemetry.records import EventCode
from telemetry.scrape.counters import gap_s
from telemetry.signals import SWAP_FREE, SWAP_TOTAL
from telemetry.sql import quote

# Signs that are further apart than these are separate findings.
_APART_S = 60
_KILLS_APART_S = 1800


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
    # The kernel and systemd may each write a line for one kill.
    kills = "greatest(count_if(source LIKE 'kernel%'), count_if(source NOT LIKE 'kernel%'))"
    yield from _logged(context, EventCode.OOM_KILL, _KILLS_APART_S, kills, OomKills)
    # A few refusals are usual while a model loads, so they count only if they go on.
    refusals = _logged(context, EventCode.MEMORY_SHORT, _APART_S, "count(*)", RefusedMemory)
    yield from (finding for finding in refusals if finding.duration_s >= _APART_S)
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
        query = (
            f"SELECT ts, replica, memory_available_bytes / 2**30 AS gib "
            f"{context.where('samples', stretch.start_s, stretch.end_s)} AND gib NOT NULL ORDER BY replica, ts"
        )
        yield _finding(stretch, LowMemory(*stretch.aggregates), query)
    yield RuledOut(FindingCode.MEMORY_PRESSURE, (lowest_gib, lowest_share))


def _logged(
    context: CheckContext, code: EventCode, apart_s: float, count_sql: str, facts: type[OomKills | RefusedMemory]
) -> Iterator[Finding]:
    """A finding for each stretch of a host's log lines with that code."""
    has_code = f"code = {quote(code)}"
    lines = f"SELECT subject, epoch(ts) AS at_s, source, text FROM {context.scope.table('events')} WHERE {has_code}"
    for stretch in context.stretches(lines, apart_s, count_sql, "arg_min(text, at_s)"):
        count, first_line = stretch.aggregates
        where = context.where("events", stretch.start_s, stretch.end_s)
        query = f"SELECT ts, subject, text {where} AND {has_code} ORDER BY ts"
        yield _finding(stretch, facts(int(count), str(first_line)), query)


def _finding(stretch: Stretch, facts: Struct, query: str) -> Finding:
    return Finding(FindingCode.MEMORY_PRESSURE, stretch.start_s, stretch.end_s, facts, query, stretch.subject)
