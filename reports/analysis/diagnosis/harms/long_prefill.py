"""One long prompt kept the others waiting. The timeline sees the harm and its cause together."""

from collections.abc import Iterator

from msgspec import Struct

from reports.analysis.diagnosis.codes import Confidence, FindingCode, HarmKind
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import Finding, overlaps
from reports.analysis.diagnosis.incidents import Incident


class LongPrefill(Struct):
    prompt_tokens: int
    usual_prompt_tokens: int
    held: int


def long_prefills(context: CheckContext, others: list[Incident]) -> Iterator[Incident]:
    """Those that are no part of a larger incident."""
    for held_up in context.timeline.held_up:
        if overlaps(held_up.start_s, held_up.end_s, (other for other in others if other.harms)):
            continue
        sent = context.during(held_up.sent_s - 0.001, held_up.sent_s + 0.001).requests
        client = context.db.value(f"SELECT coalesce({context.sender}, client) FROM {sent}")
        columns = "sent_at, client, prompt_tokens, ttft_ms, max_gap_ms, latency_ms"
        finding = Finding(
            code=FindingCode.LONG_PREFILL,
            start_s=held_up.start_s,
            end_s=held_up.end_s,
            subject=client,
            facts=LongPrefill(held_up.prompt_tokens, held_up.usual_prompt_tokens, held_up.held),
            query=f"SELECT {columns} {context.where('requests', held_up.sent_s, held_up.end_s, 10)} ORDER BY sent_at",
        )
        yield Incident(
            start_s=held_up.start_s,
            end_s=held_up.end_s,
            harm=HarmKind.SLOW,
            cause=finding,
            subject=client,
            confidence=Confidence.LIKELY,
            requests_affected=held_up.held,
            service=held_up.lane.service,
            harms=[],
            symptoms=[],
        )
