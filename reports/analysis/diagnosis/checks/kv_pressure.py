"""The KV cache is full, or requests are preempted."""

from collections.abc import Iterator

from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Ground, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, NotChecked, RuledOut
from telemetry.scrape.counters import gap_s


class KvPressure(Struct):
    kv_used_max: float | None
    preemptions: float | None


def check(context: CheckContext) -> Iterator[CheckResult]:
    if context.is_fpga:
        return
    highest, preemptions = context.db.values(f"SELECT max(kv_used_share), sum(preemptions) FROM {context.growth}")
    if highest is None:
        yield NotChecked(FindingCode.KV_PRESSURE, Need.KV_READINGS)
        return
    tight = (
        f"SELECT replica AS subject, * FROM {context.growth} WHERE kv_used_share >= {context.limits.kv_share} "
        f"OR preemptions > 0"
    )
    for stretch in context.stretches(tight, max(30, gap_s(context.step_s)), "max(kv_used_share)", "sum(preemptions)"):
        facts, start_s, end_s = KvPressure(*stretch.aggregates), stretch.start_s - context.step_s, stretch.end_s
        if facts.preemptions or context.is_sustained(stretch):
            yield Finding(
                code=FindingCode.KV_PRESSURE,
                start_s=start_s,
                end_s=end_s,
                subject=stretch.subject,
                facts=facts,
                query=(
                    f"SELECT ts, replica, kv_used_share, preemptions_total, "
                    f"waiting {context.where('samples', start_s, end_s)} ORDER BY replica, ts"
                ),
            )
    yield RuledOut(FindingCode.KV_PRESSURE, Ground.KV_HAD_ROOM, (highest, preemptions))
