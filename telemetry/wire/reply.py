"""The timing of one reply. TTFT, latency, time per token and the longest gap are defined here."""

import msgspec

from telemetry.records import Cancellation, Outcome, Request
from telemetry.units import to_ms

MAX_ERROR_CHARS = 300
_FLOWING_S = 2.0  # a reply is flowing if its last output is more recent than this


class Reply:
    """Times are seconds on any one monotonic clock."""

    __slots__ = (
        "chunks",
        "first_chunk_tokens",
        "first_s",
        "last_s",
        "max_gap_s",
        "record",
        "second_s",
        "sent_s",
        "tokens",
    )

    def __init__(self, record: Request, sent_s: float) -> None:
        self.record = record
        self.sent_s = sent_s
        self.first_s = self.second_s = self.last_s = self.max_gap_s = 0.0
        self.chunks = 0
        self.tokens = 0  # so far: the server's count, plus one for each chunk since
        self.first_chunk_tokens = 1

    def output(self, at_s: float, tokens: int = 1) -> None:
        if not self.chunks:
            self.first_s = at_s
            self.first_chunk_tokens = tokens
        elif at_s - self.last_s > self.max_gap_s:
            self.max_gap_s = at_s - self.last_s
        if self.chunks == 1:
            self.second_s = at_s
        self.last_s = at_s
        self.chunks += 1
        self.tokens += tokens

    def doubt_gaps(self, seconds: float) -> None:
        self.record.gap_doubt_ms = max(self.record.gap_doubt_ms or 0, to_ms(seconds))

    def likely_tokens(self, per_chunk: float) -> float:
        return self.tokens

    def close(self, at_s: float, outcome: Outcome, error: str | None = None) -> None:
        record = self.record
        record.outcome = outcome
        record.error = error[:MAX_ERROR_CHARS] if error else None
        record.latency_ms = to_ms(max(at_s, self.last_s, self.sent_s) - self.sent_s)
        if not self.chunks:
            return
        record.chunks = self.chunks
        record.output_tokens = self.tokens
        record.ttft_ms = to_ms(self.first_s - self.sent_s)
        if self.chunks > 1:
            record.max_gap_ms = to_ms(self.max_gap_s)
            record.tpot_ms = self._time_per_token_ms()

    def is_flowing(self, at_s: float) -> bool:
        return bool(self.chunks) and at_s - self.last_s < _FLOWING_S

    def so_far(self, at_s: float) -> Request:
        """A copy of its record: ok if it is flowing, and else as one that was silent when its run stopped."""
        copy = Reply(msgspec.structs.replace(self.record), self.sent_s)
        for name in ("chunks", "first_chunk_tokens", "first_s", "last_s", "max_gap_s", "tokens"):
            setattr(copy, name, getattr(self, name))
        if self.is_flowing(at_s):
            copy.close(self.last_s, Outcome.OK)
        else:
            copy.max_gap_s = max(self.max_gap_s, at_s - self.last_s)
            copy.close(at_s, Outcome.CANCELLED, Cancellation.STALLED_AT_STOP)
        copy.record.prompt = copy.record.prefix_hashes = None
        return copy.record

    def _time_per_token_ms(self) -> float | None:
        return per_token_ms(self.last_s - self.first_s, self.tokens - self.first_chunk_tokens)


def per_token_ms(span_s: float, tokens: int) -> float | None:
    return round(span_s * 1000 / tokens, 4) if tokens > 0 else None
