"""The one way in which a request that is still open is counted: as it would be stored if its run ended now."""

import msgspec

from telemetry.records import Cancellation, Outcome, Request


def told_until_s(told: Request) -> float:
    return told.sent_at + (told.latency_ms or 0) / 1000


def as_if_cut(told: Request, heard_s: float, is_hanging: bool = False) -> Request:
    """`told` is what `Reply.so_far` last said of it, and `heard_s` is when its sender last spoke."""
    error = Cancellation.STALLED_AT_STOP if is_hanging else Cancellation.OPEN_AT_STOP
    cut = msgspec.structs.replace(told, outcome=Outcome.CANCELLED, error=error)
    cut.latency_ms = (max(told_until_s(told), heard_s) - told.sent_at) * 1000
    if told.outcome == Outcome.OK and told.ttft_ms is not None and (told.latency_ms or 0) > told.ttft_ms:
        # A flowing reply is told again only if it falls silent, so it has kept its pace.
        grown = (cut.latency_ms - told.ttft_ms) / ((told.latency_ms or 0) - told.ttft_ms)
        cut.output_tokens = told.output_tokens and round(told.output_tokens * grown)
    return cut
