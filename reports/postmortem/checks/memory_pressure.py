"""A host is running out of memory. On a GB10 the GPU shares it, and exhaustion can hang the machine."""

from collections.abc import Iterator

from reports.postmortem.case import Case, Finding, NotChecked, RuledOut, Verdict
from reports.words import number, percent

CODES = ("memory_pressure",)


def check(case: Case) -> Iterator[Verdict]:
    if case.is_fpga:
        return
    readings = f"""SELECT replica AS subject, epoch(ts) AS at_s, memory_available_bytes / 2**30 AS gib,
        memory_available_bytes / nullif(memory_total_bytes, 0) AS share FROM {case.scope.table("samples")}"""
    lowest = case.db.one(f"SELECT min(share) AS share, arg_min(gib, share) AS gib FROM ({readings})")
    if lowest["share"] is None:
        yield NotChecked("memory_pressure", "each host's node_exporter (--node)")
        return
    for stretch in case.stretches(
        f"FROM ({readings}) WHERE share < {case.limits.memory_share}", 60, "min(gib) AS gib", "min(share) AS share"
    ):
        host, start_s, end_s = stretch["subject"], stretch["start_s"], stretch["end_s"]
        yield Finding(
            code="memory_pressure",
            start_s=start_s,
            end_s=end_s,
            subject=host,
            stories=("memory",),
            rank=42,
            chart="memory",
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
                f"{case.where('samples', start_s, end_s)} AND gib NOT NULL ORDER BY replica, ts"
            ),
        )
    yield RuledOut(
        "memory_pressure", f"available memory never fell below {number(lowest['gib'])} GiB ({percent(lowest['share'])})"
    )
