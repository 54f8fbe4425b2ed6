"""A stream's time per token, when it can be known.

It is the time from the first output to the last, over the tokens that came after the first. That holds only if the
stream showed its tokens as they were made. Servers hide some, such as reasoning or a tool call's markup, and proxies
hold some back and send them in a lump. Either makes a server look faster than it is, so the figure is then unknown.
"""

from typing import NamedTuple

from telemetry.wire.reply import per_token_ms

SAME_MOMENT_S = 0.001  # chunks this soon after the first came with it
LUMP_TPOT_MS, LUMP_SHARE = 0.2, 0.05  # no model is that fast, in so small a share of a reply's time
_BYTES_PER_TOKEN = 3.5  # a little under ordinary text's
_SPARE_SHARE, _SPARE_TOKENS = 1.25, 2  # a stream may hide this many and still be timed, such as its end marker
_FEWEST_LARGE_CHUNKS = 4
_SILENT_END_GAPS, _SILENT_END_SHARE = 3, 0.2


class Shown(NamedTuple):
    """What a stream showed of its tokens."""

    chunks: int
    text_bytes: int
    first_chunks: int  # those that came at the first moment
    first_bytes: int
    span_s: float  # from the first output to the last
    blanks: int  # later chunks with no text
    blanks_span_s: float  # from the first output to the last of those
    finish_span_s: float  # and to the finish reason


def from_final_count(shown: Shown, tokens: int) -> float | None:
    """For a server that counts its tokens only at the end, if at all."""
    chunks, span_s = shown.chunks, shown.span_s
    if tokens <= chunks + 1:
        return per_token_ms(span_s, tokens - min(shown.first_chunks, round(tokens * shown.first_chunks / chunks) or 1))
    if shown.blanks > 1:  # one is only the finish. More stand for tokens that have no text
        chunks, span_s = chunks + shown.blanks, max(span_s, shown.blanks_span_s)
    most_shown = _SPARE_SHARE * max(chunks, shown.text_bytes / _BYTES_PER_TOKEN) + _SPARE_TOKENS
    came_in_few_lumps = chunks - shown.first_chunks < _FEWEST_LARGE_CHUNKS - 1 and tokens > 2 * chunks
    silent_end_s = shown.finish_span_s - span_s
    went_on_unseen = silent_end_s > max(_SILENT_END_GAPS / chunks, _SILENT_END_SHARE) * span_s
    if tokens > most_shown or came_in_few_lumps or went_on_unseen:
        return None
    by_text = round(tokens * shown.first_bytes / max(shown.text_bytes, 1)) if tokens > chunks else 0
    return per_token_ms(span_s, tokens - max(shown.first_chunks, by_text))


def is_lump(tpot_ms: float, span_s: float, latency_s: float) -> bool:
    return span_s < SAME_MOMENT_S or (tpot_ms < LUMP_TPOT_MS and span_s < LUMP_SHARE * latency_s)
