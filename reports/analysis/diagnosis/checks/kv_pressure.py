"""The KV cache is full, or requests are preempted."""

from collections.abc import Iterator

from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, overlaps, ruled_out_if
from reports.analysis.diagnosis.thresholds import APART_S
from telemetry.records import EventCode
from telemetry.scrape.counters import gap_s
from telemetry.sql import is_one_of, quote


class KvPressure(Struct):
    kv_used_max: float | None
    preemptions: float | None
    logged: str | None = None  # the server's own words for it
    failed: int = 0  # requests, by its own log


def check(context: CheckContext) -> Iterator[CheckResult]:
    logged = list(_logged(context))
    yield from logged
    highest, preemptions = context.db.values(f"SELECT max(kv_used_share), sum(preemptions) FROM {context.growth}")
    yield ruled_out_if(highest is not None, FindingCode.KV_PRESSURE, Need.KV_READINGS, highest, preemptions)
    is_tight = f"kv_used_share >= {context.limits.kv_share} OR preemptions > 0"
    tight = f"SELECT replica AS subject, * FROM {context.growth} WHERE {is_tight}"
    for stretch in context.stretches(tight, max(30, gap_s(context.step_s)), "max(kv_used_share)", "sum(preemptions)"):
        facts, start_s, end_s = KvPressure(*stretch.aggregates), stretch.start_s - context.step_s, stretch.end_s
        # One reading alone may have caught an instant.
        is_sustained = stretch.moments > 1 and stretch.moments * context.step_s >= context.limits.sustained_s
        if (facts.preemptions or is_sustained) and not overlaps(start_s, end_s, logged):
            columns = "ts, replica, kv_used_share, preemptions_total, waiting"
            query = context.evidence(columns, "samples", start_s, end_s, order="replica, ts")
            yield Finding(FindingCode.KV_PRESSURE, start_s, end_s, facts, query, stretch.subject)


def _logged(context: CheckContext) -> Iterator[Finding]:
    is_full = f"code = {quote(EventCode.KV_FULL)}"
    lines = f"SELECT subject, epoch(ts) AS at_s, text FROM {context.scope.table('events')} WHERE {is_full}"
    for stretch in context.stretches(lines, APART_S, "arg_min(text, at_s)"):
        start_s, end_s = stretch.start_s, stretch.end_s
        during, own = context.during(start_s - 1, end_s + 1), quote(stretch.subject)
        failed = context.db.value(
            f"SELECT count(*) FROM {during.table('events')} WHERE code = ? AND subject = {own}", EventCode.SERVER_ERROR
        )
        highest = context.db.value(f"SELECT max(kv_used_share) FROM {during.table('samples')} WHERE replica = {own}")
        codes = is_one_of("code", (EventCode.KV_FULL, EventCode.SERVER_ERROR))
        query = f"SELECT ts, subject, text {context.where('events', start_s, end_s)} AND {codes} ORDER BY ts"
        facts = KvPressure(highest, None, str(stretch.aggregates[0]), failed)
        yield Finding(FindingCode.KV_PRESSURE, start_s, end_s, facts, query, stretch.subject)
