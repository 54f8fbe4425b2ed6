"""A host is running out of memory. On a GB10 the GPU shares it, and exhaustion can hang the machine."""

from collections.abc import Iterator

from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import CheckContext, CheckResult, Finding, NotChecked, RuledOut
from reports.words import number, percent
from telemetry.signals import MEMORY_AVAILABLE

CODES = (FindingCode.MEMORY_PRESSURE,)


def check(context: CheckContext) -> Iterator[CheckResult]:
    if context.is_fpga:
        return
    readings = f"""SELECT replica AS subject, epoch(ts) AS at_s, memory_available_bytes / 2**30 AS gib,
        memory_available_bytes / nullif(memory_total_bytes, 0) AS share FROM {context.scope.table("samples")}"""
    lowest = context.db.one(f"SELECT min(share) AS share, arg_min(gib, share) AS gib FROM ({readings})")
    if lowest["share"] is None:
        yield NotChecked(FindingCode.MEMORY_PRESSURE, "each host's node_exporter (--node)")
        return
    for stretch in context.stretches(
        f"FROM ({readings}) WHERE share < {context.limits.memory_share}", 60, "min(gib) AS gib", "min(share) AS share"
    ):
        host, start_s, end_s = stretch["subject"], stretch["start_s"], stretch["end_s"]
        yield Finding(
            code=FindingCode.MEMORY_PRESSURE,
            start_s=start_s,
            end_s=end_s,
            subject=host,
            stories=("memory",),
            rank=42,
            chart=MEMORY_AVAILABLE,
            title=f"{host} had only {number(stretch['gib'])} GiB of memory left",
            observed=f"Available memory fell to {percent(stretch['share'])} of the host's.",
            inferred="Other work shares this machine with the model. If memory runs out, the whole host can hang.",
            remedy=(
                "Lower that copy's --gpu-memory-utilization (0.04 frees 5 GiB of 128) and restart it while "
                "another serves, or move the other work."
            ),
            evidence={"available_gib": round(stretch["gib"], 2), "available_share": stretch["share"]},
            query=(
                f"SELECT ts, replica, memory_available_bytes / 2**30 AS gib "
                f"{context.where('samples', start_s, end_s)} AND gib NOT NULL ORDER BY replica, ts"
            ),
        )
    yield RuledOut(
        FindingCode.MEMORY_PRESSURE,
        f"available memory never fell below {number(lowest['gib'])} GiB ({percent(lowest['share'])})",
    )
