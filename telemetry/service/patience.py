"""The times in which each request waited without output, and how long such a wait may be before it is overdue.

A request is silent until its first token, and in any pause after it. Where tokens were not timed, it is silent until it
ends. What is usual for each of those comes from the served requests of its own model. A request that is larger than
usual gets more time in proportion, so a 72,000-token prompt may take a minute.
"""

import math
from dataclasses import dataclass, fields
from enum import IntEnum

import numpy as np

from telemetry.scan import Floats, Indexes, Mask, deviation, median
from telemetry.service.requests import Rows
from telemetry.service.spells import Limits

FEWEST_SERVED = 3  # requests, to say what is usual
_TIMES_USUAL = 3  # a wait is overdue at this many times its usual length
_DEVIATIONS = 3  # or at this many deviations of the log of its length, where lengths vary widely
_TIMES_USUAL_FOR_A_REPLY = 6  # with no token times, a reply from a slow replica looks like silence until it ends
_UNKNOWN_SIZE_PERCENT = 90  # a request that never ended has no size, so it is taken for a large one
_STREAMED_SHARE = 0.9  # if this share of a model's replies were streams, its unanswered requests are taken for streams
_SLOW_PREFILL_TOKENS_PER_S = 500  # assumed until a request has been served
_LONG_PROMPT_TIMES = 8
_SHORTEST_LONG_PROMPT_TOKENS = 1024


def long_prompt_tokens(usual_tokens: float) -> float:
    """A prompt with this many uncached tokens may hold up the other requests."""
    return max(_LONG_PROMPT_TIMES * usual_tokens, _SHORTEST_LONG_PROMPT_TOKENS)


class Phase(IntEnum):
    FIRST_TOKEN = 0
    WHOLE_REPLY = 1
    UNTIMED_STREAM = 2  # from its first token to its end, with no word of the gaps between
    PAUSE = 3


@dataclass
class Waits:
    """A pause has a known length, but may lie anywhere from `from_s` to `to_s`. Any other wait fills that time."""

    row: Indexes
    phase: Indexes
    from_s: Floats
    to_s: Floats
    length_s: Floats
    patience_s: Floats  # past this, it is overdue
    work_s: Floats  # the longest that its own work may plausibly take, and so keep the others waiting too

    def __getitem__(self, chosen: Indexes | Mask) -> "Waits":
        return Waits(*(getattr(self, field.name)[chosen] for field in fields(self)))


def waits_of(rows: Rows, is_typical: Mask, limits: Limits) -> Waits:
    """In the order that they began. What is usual is learnt from the rows that are `is_typical`."""
    has_first, is_served = ~np.isnan(rows.first_s), rows.is_ok & is_typical
    is_stream = has_first | (rows.is_streamed == 1)
    for service in np.unique(rows.service):
        served = is_served & (rows.service == service)
        if served.any() and has_first[served].mean() >= _STREAMED_SHARE:
            is_stream |= (rows.service == service) & ~rows.is_ok & np.isnan(rows.is_streamed)
    is_timed, first_s = has_first & ~np.isnan(rows.pause_s), np.where(has_first, rows.first_s, rows.end_s)
    flow_s, tail_s = rows.last_output_s - rows.first_s, rows.end_s - rows.last_output_s
    # A reply that fell silent for good has that silence as its longest pause too.
    pause_s = np.where(rows.pause_s <= flow_s, rows.pause_s, np.where(rows.is_ok, flow_s, 0))
    by_prompt, by_reply, by_neither = [rows.prompt_size], [rows.reply_size], list[Floats]()
    # Each kind of wait: its phase, the rows that have it, its start, end and length, and the sizes that it grows with.
    spans = (
        (Phase.FIRST_TOKEN, is_stream, rows.sent_s, first_s, first_s - rows.sent_s, by_prompt),
        (Phase.WHOLE_REPLY, ~is_stream, rows.sent_s, rows.end_s, rows.end_s - rows.sent_s, by_prompt + by_reply),
        (Phase.UNTIMED_STREAM, has_first & ~is_timed & rows.is_ok, rows.first_s, rows.end_s, flow_s, by_reply),
        (Phase.PAUSE, is_timed & ~rows.is_steady, rows.first_s, rows.last_output_s, pause_s, by_neither),
        (Phase.PAUSE, has_first & (rows.is_failed | rows.is_cut), rows.last_output_s, rows.end_s, tail_s, by_neither),
    )
    parts = []
    for phase, has_it, from_s, to_s, length_s, own_sizes in spans:
        for service in np.unique(rows.service[has_it]):
            is_own = rows.service == service
            lengths_s, usual = (pause_s, is_timed) if phase is Phase.PAUSE else (length_s, has_it)
            if phase is Phase.WHOLE_REPLY and not (rows.is_streamed[is_own] == 0).any():
                usual = is_own  # they may be streams like the others, whose first tokens were not timed
            patience_s, work_s = _patience(phase, lengths_s, own_sizes, is_own & usual & is_served, limits)
            own = np.flatnonzero(is_own & has_it & (length_s > 0))
            columns = (from_s, to_s, length_s, patience_s, work_s)
            parts.append((own, np.full(len(own), phase), *(column[own] for column in columns)))
    waits = Waits(*map(np.concatenate, zip(*parts, strict=True)))
    return waits[np.argsort(waits.from_s, kind="stable")]


def _patience(
    phase: Phase, lengths_s: Floats, sizes: list[Floats], is_usual: Mask, limits: Limits
) -> tuple[Floats, Floats]:
    """Each row's `patience_s` and `work_s`, learnt from the rows that are `is_usual`."""
    is_reply = phase in (Phase.WHOLE_REPLY, Phase.UNTIMED_STREAM)
    if is_usual.sum() < FEWEST_SERVED:
        prefill_s = np.nan_to_num(sizes[0]) / _SLOW_PREFILL_TOKENS_PER_S if sizes else np.zeros(len(lengths_s))
        seen_s = float(lengths_s[is_usual].min()) if is_usual.any() else 0
        patience_s = np.maximum(limits.hung_s * (_TIMES_USUAL if is_reply else 1) + prefill_s, _TIMES_USUAL * seen_s)
        return patience_s, patience_s
    scale = np.ones(len(lengths_s))
    for size in sizes:
        if (usual_size := median(size[is_usual])) > 0:
            large = np.nanpercentile(size[is_usual], _UNKNOWN_SIZE_PERCENT)
            scale = np.maximum(scale, np.where(np.isnan(size), large, size) / usual_size)
    logs = np.log(np.maximum(lengths_s[is_usual], 1e-3) / scale[is_usual])
    # A long freeze may have held nearly half of them, so the quicker ones bound how much is taken for usual.
    quickest, quick, middle = np.percentile(logs, [5, 30, 50])
    usual_log = min(middle, quick + (quick - quickest))
    spread = math.exp(_DEVIATIONS * min(deviation(logs), 2 * (quick - quickest)))
    expected_s = scale * math.exp(usual_log)
    times = max(_TIMES_USUAL_FOR_A_REPLY if is_reply else _TIMES_USUAL, spread)
    return np.maximum(limits.outage_s, times * expected_s), _TIMES_USUAL * expected_s
