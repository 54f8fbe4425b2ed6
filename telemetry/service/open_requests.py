"""The one way in which a request that is still open is counted: as it would be stored if its run ended now."""

import msgspec

from telemetry.records import Cancellation, Outcome, Request


def known_until_s(snapshot: Request) -> float:
    """The last moment that this record of a request covers."""
    return snapshot.sent_at + (snapshot.latency_ms or 0) / 1000


def as_if_cut(snapshot: Request, heard_s: float, is_hanging: bool = False) -> Request:
    """`snapshot` is the latest from `Reply.so_far`, and `heard_s` is the time of the latest tick of its worker."""
    error = Cancellation.STALLED_AT_STOP if is_hanging else Cancellation.OPEN_AT_STOP
    cut = msgspec.structs.replace(snapshot, outcome=Outcome.CANCELLED, error=error)
    cut.latency_ms = (max(known_until_s(snapshot), heard_s) - snapshot.sent_at) * 1000
    ttft_ms, latency_ms = snapshot.ttft_ms, snapshot.latency_ms or 0
    if snapshot.outcome == Outcome.OK and ttft_ms is not None and latency_ms > ttft_ms:
        # A flowing reply gets a new snapshot only if it falls silent, so without one it has kept its pace.
        grown = (cut.latency_ms - ttft_ms) / (latency_ms - ttft_ms)
        cut.output_tokens = snapshot.output_tokens and round(snapshot.output_tokens * grown)
    return cut
