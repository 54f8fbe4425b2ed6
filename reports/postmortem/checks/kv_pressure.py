"""The KV cache is full, or requests are preempted."""

from collections.abc import Iterator

from reports.postmortem.case import SCRAPE, Case, Finding, NotChecked, RuledOut, Verdict
from reports.words import count, percent, span

CODES = ("kv_pressure",)


def check(case: Case) -> Iterator[Verdict]:
    if case.is_fpga:
        return
    highest = case.db.value(f"SELECT max(kv_used_share) FROM {case.readings}")
    if highest is None:
        yield NotChecked("kv_pressure", f"KV use from {SCRAPE}")
        return
    tight = (
        f"SELECT replica AS subject, * FROM {case.readings} WHERE kv_used_share >= {case.limits.kv_share} "
        f"OR preemptions > 0"
    )
    for stretch in case.stretches(
        tight, 30, "max(kv_used_share) AS most", "coalesce(sum(preemptions), 0) AS preempted"
    ):
        replica, start_s, end_s = stretch["subject"], stretch["start_s"] - 1, stretch["end_s"]
        if stretch["preempted"] or stretch["n"] >= case.limits.sustained_s:
            yield Finding(
                code="kv_pressure",
                start_s=start_s,
                end_s=end_s,
                subject=replica,
                stories=("load",),
                rank=55,
                chart="kv",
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
                    f"waiting {case.where('samples', start_s, end_s)} ORDER BY replica, ts"
                ),
            )
    yield RuledOut("kv_pressure", f"KV use peaked at {percent(highest)}, with no preemption")
