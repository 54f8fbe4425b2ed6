"""A host is running out of memory. On a GB10 the GPU shares it, and exhaustion can hang the machine."""

from collections.abc import Iterator

from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Ground, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, NotChecked, RuledOut


class LowMemory(Struct):
    available_gib: float
    available_share: float


def check(context: CheckContext) -> Iterator[CheckResult]:
    if context.is_fpga:
        return
    readings = f"""SELECT replica AS subject, epoch(ts) AS at_s, memory_available_bytes / 2**30 AS gib,
        memory_available_bytes / nullif(memory_total_bytes, 0) AS share FROM {context.scope.table("samples")}"""
    lowest_gib, lowest_share = context.db.values(f"SELECT arg_min(gib, share), min(share) FROM ({readings})")
    if lowest_share is None:
        yield NotChecked(FindingCode.MEMORY_PRESSURE, Need.NODE_EXPORTER)
        return
    short = f"FROM ({readings}) WHERE share < {context.limits.memory_share}"
    for stretch in context.stretches(short, 60, "round(min(gib), 2)", "min(share)"):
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
