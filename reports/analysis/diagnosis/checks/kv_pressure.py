"""The KV cache is full, or requests are preempted."""

from collections.abc import Iterator

from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import SCRAPE, CheckContext, CheckResult, Finding, NotChecked, RuledOut
from reports.words import count, percent, span
from telemetry.signals import KV_USED

CODES = (FindingCode.KV_PRESSURE,)


def check(context: CheckContext) -> Iterator[CheckResult]:
    if context.is_fpga:
        return
    highest = context.db.value(f"SELECT max(kv_used_share) FROM {context.readings}")
    if highest is None:
        yield NotChecked(FindingCode.KV_PRESSURE, f"KV use from {SCRAPE}")
        return
    tight = (
        f"SELECT replica AS subject, * FROM {context.readings} WHERE kv_used_share >= {context.limits.kv_share} "
        f"OR preemptions > 0"
    )
    for stretch in context.stretches(
        tight, 30, "max(kv_used_share) AS most", "coalesce(sum(preemptions), 0) AS preempted"
    ):
        replica, start_s, end_s = stretch["subject"], stretch["start_s"] - 1, stretch["end_s"]
        if stretch["preempted"] or stretch["n"] >= context.limits.sustained_s:
            yield Finding(
                code=FindingCode.KV_PRESSURE,
                start_s=start_s,
                end_s=end_s,
                subject=replica,
                stories=("load",),
                rank=55,
                chart=KV_USED,
                title=f"{replica} ran short of KV cache for {span(end_s - start_s)}",
                observed=(
                    f"KV use reached {percent(stretch['most'])}, with {count(stretch['preempted'], 'preemption')}."
                ),
                inferred="New requests wait for space, and a preempted one has its prompt computed again.",
                remedy=(
                    "Lower --max-num-seqs or --max-model-len, or raise --gpu-memory-utilization if the host "
                    "has memory to spare."
                ),
                evidence={"kv_used_max": stretch["most"], "preemptions": stretch["preempted"]},
                query=(
                    f"SELECT ts, replica, kv_used_share, preemptions_total, "
                    f"waiting {context.where('samples', start_s, end_s)} ORDER BY replica, ts"
                ),
            )
    yield RuledOut(FindingCode.KV_PRESSURE, f"KV use peaked at {percent(highest)}, with no preemption")
