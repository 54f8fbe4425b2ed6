"""A stream is delivered in one lump."""

from collections.abc import Iterator

from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Ground, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, NotChecked, RuledOut
from telemetry.wire.pace import LUMP_SHARE

FEWEST_STREAMS = 5
_APART_S, _LUMPED_SHARE = 300, 0.25


class Lumps(Struct):
    lumps: int
    streams: int
    median_latency_ms: float


def check(context: CheckContext) -> Iterator[CheckResult]:
    if context.is_fpga:
        return
    # A recorded reply in one chunk may never have been asked to stream.
    streams = (
        "outcome = 'ok' AND output_tokens >= 10 AND ttft_ms >= 100 AND (chunks IS DISTINCT FROM 1 OR late_ms NOT NULL)"
    )
    lump = (
        f"latency_ms - ttft_ms < least({context.limits.lump_tpot_ms} * output_tokens, {LUMP_SHARE} * latency_ms) "
        f"AND coalesce(doubt_ms, 0) < 20"
    )
    total, lumped = context.db.values(
        f"SELECT count(*), count(*) FILTER ({lump}) FROM {context.scope.requests} WHERE {streams}"
    )
    if total < FEWEST_STREAMS:
        yield NotChecked(FindingCode.BUFFERING, Need.STREAMS)
        return
    lumps = f"""SELECT 0 AS subject, epoch(sent_at) AS at_s, latency_ms FROM {context.scope.requests}
        WHERE {streams} AND {lump}"""
    apart_s = 1e9 if lumped > total / 2 else _APART_S  # most of them: it is one setting, however far apart they are
    sums = "median(latency_ms)", "max(at_s + latency_ms / 1000)"
    for stretch in context.stretches(lumps, apart_s, *sums) if lumped else ():
        (latency_ms, end_s), start_s = stretch.aggregates, stretch.start_s
        during = context.during(start_s, stretch.end_s + 0.001).requests
        if stretch.moments >= FEWEST_STREAMS and stretch.moments >= _LUMPED_SHARE * (
            among := context.db.value(f"SELECT count(*) FROM {during} WHERE {streams}")
        ):
            yield Finding(
                code=FindingCode.BUFFERING,
                start_s=start_s,
                end_s=end_s,
                facts=Lumps(stretch.moments, among, latency_ms),
                query=(
                    f"SELECT sent_at, ttft_ms, latency_ms, output_tokens, "
                    f"chunks {context.where('requests', start_s, end_s)} ORDER BY sent_at"
                ),
            )
    yield RuledOut(FindingCode.BUFFERING, Ground.STREAMS_SPREAD, (total,))
