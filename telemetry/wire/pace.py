"""A stream's time per token, when it can be known.

It is the time from the first output to the last, over the tokens that came after the first. That holds only if the
stream showed its tokens as they were made. Servers hide some, such as reasoning or a tool call's markup, and proxies
hold some back and send them in a lump. Either makes a server look faster than it is, so the figure is then unknown.
"""

from typing import NamedTuple

from telemetry.wire.reply import per_token_ms

SAME_MOMENT_S = 0.001  # chunks this soon after the first came with it
# Output came in a lump if it was faster than any model, and took only this share of the reply's time.
LUMP_TPOT_MS = 0.2
LUMP_SHARE = 0.05
_BYTES_PER_TOKEN = 3.5  # a little under ordinary text's
# A stream may hide a few tokens, such as its end marker, and still be timed: this many times those shown, plus a few.
_HIDDEN_FACTOR = 1.25
_HIDDEN_TOKENS = 2
_FEWEST_LARGE_CHUNKS = 4  # chunks of several tokens each show the pace only if there are this many
# The model went on unseen if its finish came later than both this many mean gaps and this share of the stream's span.
_SILENT_END_GAPS = 3
_SILENT_END_SHARE = 0.2


class StreamShape(NamedTuple):
    """What a stream showed of its tokens."""

    chunks: int
    text_bytes: int
    first_chunks: int  # those that came at the first moment
    first_bytes: int
    span_s: float  # from the first output to the last
    blanks: int  # later chunks with no text
    blanks_span_s: float  # from the first output to the last of those
    finish_span_s: float  # and to the finish reason


def from_final_count(shape: StreamShape, tokens: int) -> float | None:
    """For a server that counts its tokens only at the end, if at all."""
    chunks, span_s = shape.chunks, shape.span_s
    if tokens <= chunks + 1:
        first_tokens = min(shape.first_chunks, round(tokens * shape.first_chunks / chunks) or 1)
        return per_token_ms(span_s, tokens - first_tokens)
    if shape.blanks > 1:  # one is only the finish. More stand for tokens that have no text
        chunks, span_s = chunks + shape.blanks, max(span_s, shape.blanks_span_s)
    most_shown = _HIDDEN_FACTOR * max(chunks, shape.text_bytes / _BYTES_PER_TOKEN) + _HIDDEN_TOKENS
    came_in_few_lumps = chunks - shape.first_chunks < _FEWEST_LARGE_CHUNKS - 1 and tokens > 2 * chunks
    silent_end_s = shape.finish_span_s - span_s
    went_on_unseen = silent_end_s > max(_SILENT_END_GAPS / chunks, _SILENT_END_SHARE) * span_s
    if tokens > most_shown or came_in_few_lumps or went_on_unseen:
        return None
    first_tokens_by_text = round(tokens * shape.first_bytes / max(shape.text_bytes, 1)) if tokens > chunks else 0
    return per_token_ms(span_s, tokens - max(shape.first_chunks, first_tokens_by_text))


def is_lump(tpot_ms: float, span_s: float, latency_s: float) -> bool:
    return span_s < SAME_MOMENT_S or (tpot_ms < LUMP_TPOT_MS and span_s < LUMP_SHARE * latency_s)
