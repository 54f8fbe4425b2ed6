"""A stream is delivered in one lump."""

from collections.abc import Iterator

from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, ruled_out_if
from reports.analysis.diagnosis.thresholds import APART_S, FEWEST_REQUESTS
from telemetry.wire.pace import LUMP_SHARE

_LUMPED_SHARE = 0.25  # of the streams of that time


class Lumps(Struct):
    lumps: int
    streams: int
    median_latency_ms: float


def check(context: CheckContext) -> Iterator[CheckResult]:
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
    yield ruled_out_if(total >= FEWEST_REQUESTS, FindingCode.BUFFERING, Need.STREAMS, total)
    lumps = f"""SELECT 0 AS subject, epoch(sent_at) AS at_s, latency_ms FROM {context.scope.requests}
        WHERE {streams} AND {lump}"""
    # If most streams were lumped, one setting did it, however far apart they are.
    apart_s = 1e9 if lumped > total / 2 else APART_S
    sums = "median(latency_ms)", "max(at_s + latency_ms / 1000)"
    for stretch in context.stretches(lumps, apart_s, *sums) if lumped else ():
        if stretch.moments < FEWEST_REQUESTS:
            continue
        start_s, (latency_ms, end_s) = stretch.start_s, stretch.aggregates
        during = context.during(start_s, stretch.end_s + 0.001).requests
        among = context.db.value(f"SELECT count(*) FROM {during} WHERE {streams}")
        if stretch.moments >= _LUMPED_SHARE * among:
            columns = "sent_at, ttft_ms, latency_ms, output_tokens, chunks"
            query = context.evidence(columns, "requests", start_s, end_s, order="sent_at")
            yield Finding(FindingCode.BUFFERING, start_s, end_s, Lumps(stretch.moments, among, latency_ms), query)
