"""When a lane held requests and gave no output.

1. A lane shows life when it gives a first token, ends a reply, or keeps a stream flowing. The gaps between those signs
   are the candidates. A queue that still moves has no such gap.
2. Each gap is narrowed to the times in which some request was waiting.
3. Such a time is a silence if a request waited in it for longer than its patience (`patience.py`), unless the replies
   that followed show a server that is only slow.
4. A silence carries evidence, which grows with the number of overdue requests and with how overdue they were.
   `waiting.py` decides from that whether to report it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from telemetry.scan import Floats, Indexes, Mask
from telemetry.service.patience import Phase, Waits
from telemetry.service.requests import UNNAMED, Cells, Rows
from telemetry.service.spells import Limits

# An overdue request counts for 1, and for 2 at twice its patience. One that stopped in mid-stream counts for 1 more.
FAR_OVERDUE = 2
ENOUGH_EVIDENCE = 3
_PRIOR_REPLIES = 4  # keeps the allowance for chance moderate when only a few replies followed a silence
# On a fast server the least patience is very long, so the evidence also counts from this many times a wait's `work_s`.
_OVERDUE_TIMES_WORK = 10
SAME_PAUSE_SHARE = 0.8  # a stream's pause and a gap can be the same event if their lengths agree this well
_HELD_S = 1  # a request that waited in a silence for this long was held by it


@dataclass
class Silence:
    start_s: float
    end_s: float
    evidence: float
    named_evidence: float  # from the requests that name their replica
    busy_with_row: int | None  # the row whose own work may have taken all that time
    overdue: Indexes  # the rows that waited for longer than their patience
    held: Indexes  # the rows that waited in it, and did not fail
    is_over: bool


def gaps_between(from_s: Floats, to_s: Floats, least_s: float) -> tuple[Floats, Floats]:
    """The starts and ends of the times that no span covers, with those before the first and after the last."""
    order = np.argsort(from_s, kind="stable")
    starts_s = np.concatenate(([-math.inf], np.maximum.accumulate(to_s[order])))
    ends_s = np.concatenate((from_s[order], [math.inf]))
    is_long = ends_s - starts_s >= least_s
    return starts_s[is_long], ends_s[is_long]


def touches(from_s: Floats, to_s: Floats, starts_s: Floats, ends_s: Floats) -> Mask:
    """Whether each span overlaps any of some others, which are in order and apart."""
    return np.searchsorted(ends_s, from_s, "left") < np.searchsorted(starts_s, to_s, "right")


def may_be_silent(cells: Cells, is_own: Mask, may_be_own: Mask, least_s: float) -> Mask:
    """The cells that hold a long wait at a time when the lane ended no reply."""
    ended_s = np.concatenate(
        [ends_s[is_own & (cells.served > 0)] for ends_s in (cells.first_ended_s, cells.last_ended_s)]
    )
    starts_s, ends_s = gaps_between(ended_s, ended_s, least_s)
    # It must have been open for that long within the gap.
    first = np.searchsorted(ends_s, cells.from_s + least_s)
    stop = np.searchsorted(starts_s, cells.until_s - least_s, "right")
    return may_be_own & (cells.longest_silence_s >= least_s) & (first < stop)


def silences(rows: Rows, waits: Waits, is_own: Mask, may_be_own: Mask, limits: Limits) -> Iterator[Silence]:
    starts_s, ends_s = gaps_between(*_signs_of_life(rows, is_own, limits), limits.outage_s)
    waits = waits[(is_own | (may_be_own & ~rows.is_ok))[waits.row]]
    long = waits[waits.length_s > waits.patience_s]
    if not len(long.row):
        return
    reach_s = np.maximum.accumulate(waits.to_s)
    is_candidate = touches(starts_s, ends_s, *covered(long.from_s, long.to_s))
    is_candidate &= ends_s - starts_s > long.patience_s.min()
    for from_s, to_s in zip(starts_s[is_candidate].tolist(), ends_s[is_candidate].tolist(), strict=True):
        near = np.arange(np.searchsorted(reach_s, from_s, "right"), np.searchsorted(waits.from_s, to_s))
        near = near[waits.to_s[near] > from_s]
        waited_s = np.minimum(waits.to_s[near], to_s) - np.maximum(waits.from_s[near], from_s)
        if (waited_s > waits.patience_s[near]).any():
            yield from _silences_in_gap(rows, waits[near], from_s, to_s)


def covered(from_s: Floats, to_s: Floats) -> tuple[Floats, Floats]:
    """The starts and ends of the times that some span covers."""
    starts_s, ends_s = gaps_between(from_s, to_s, 0)
    return ends_s[:-1], starts_s[1:]


def _signs_of_life(rows: Rows, is_own: Mask, limits: Limits) -> tuple[Floats, Floats]:
    """The starts and ends of the spans in which the lane gave output. Many are a single moment."""
    began, ended = is_own & ~np.isnan(rows.first_s), is_own & rows.is_ok
    # The longest pause of a reply that fell silent for good is that last silence.
    paused_only_at_end = (rows.pause_s > rows.last_output_s - rows.first_s) & ~rows.is_ok
    is_flowing = (rows.pause_s < limits.outage_s) | rows.is_steady | paused_only_at_end
    last_s = np.fmax(rows.first_s, rows.last_output_s)
    flowed_s = np.where(is_flowing, last_s, rows.first_s)
    return (
        np.concatenate((rows.first_s[began], last_s[began], rows.end_s[ended])),
        np.concatenate((flowed_s[began], last_s[began], rows.end_s[ended])),
    )


def _silences_in_gap(rows: Rows, waits: Waits, from_s: float, to_s: float) -> Iterator[Silence]:
    is_placed = waits.length_s >= waits.to_s - waits.from_s - 1e-3
    # A stream whose longest pause is far longer than this gap had that pause at another time.
    waits = waits[is_placed | (to_s - from_s >= SAME_PAUSE_SHARE * waits.length_s)]
    # One that was overdue already while others were being served was lost, and shows no silence.
    waits = waits[rows.is_ok[waits.row] | (waits.phase == Phase.PAUSE) | (waits.from_s + waits.patience_s >= from_s)]
    if not len(waits.row):
        return
    is_pause = waits.length_s < waits.to_s - waits.from_s - 1e-3
    if is_pause.any() and (flowing_s := to_s - from_s - float(waits.length_s[is_pause].min())) > 0:
        # Those streams flowed for the rest of the gap. If a first token ends the gap, the pause lay at its end.
        # Otherwise its place is unknown, and it is put in the middle.
        ends_it = ((waits.phase == Phase.FIRST_TOKEN) & (waits.to_s <= to_s)).any()
        if ends_it:
            from_s += flowing_s
        else:
            from_s, to_s = from_s + flowing_s / 2, to_s - flowing_s / 2
        waits = waits[(waits.from_s < to_s) & (waits.to_s > from_s)]
    since_s, until_s = np.maximum(waits.from_s, from_s), np.minimum(waits.to_s, to_s)
    # Requests far apart show only that each of them hung.
    for start_s, end_s in zip(*covered(since_s, until_s), strict=True):
        is_in = (since_s >= start_s) & (until_s <= end_s)
        if silence := _silence_if_any(rows, waits[is_in], float(start_s), float(end_s), math.isfinite(to_s)):
            yield silence


def _silence_if_any(rows: Rows, waits: Waits, start_s: float, end_s: float, is_over: bool) -> Silence | None:
    since_s = np.maximum(waits.from_s, start_s)
    waited_s = np.minimum(waits.to_s, end_s) - since_s
    is_overdue = waited_s > waits.patience_s
    if not is_overdue.any():
        return None
    # Whatever came before the first was overdue may have kept the lane busy, as a very long prompt does.
    is_early = since_s <= (since_s + waits.patience_s)[is_overdue].min()
    busy_until_s = np.where(is_early, since_s + waits.work_s, 0)
    is_mid_stream = waits.phase == Phase.PAUSE
    is_served = rows.is_ok[waits.row]
    were_only_late = is_served[is_overdue].all() and not is_mid_stream[is_overdue].any()
    if were_only_late and _is_only_slow(waits.to_s[is_served] - end_s, end_s - start_s):
        return None
    times_overdue = np.maximum(waited_s / np.minimum(waits.patience_s, _OVERDUE_TIMES_WORK * waits.work_s), 1)
    weights = np.minimum(FAR_OVERDUE, 1 + np.log2(times_overdue)) + np.where(is_mid_stream, 1, 0)
    weights = np.where(is_overdue, weights, 0)
    return Silence(
        start_s=start_s,
        end_s=end_s,
        evidence=float(weights.sum()),
        named_evidence=float(weights[rows.replica[waits.row] != UNNAMED].sum()),
        busy_with_row=int(waits.row[busy_until_s.argmax()]) if end_s <= busy_until_s.max() else None,
        overdue=np.unique(waits.row[is_overdue]),
        held=np.unique(waits.row[(waited_s >= _HELD_S) & ~rows.is_failed[waits.row]]),
        is_over=is_over,
    )


def _is_only_slow(answered_after_s: Floats, gap_s: float) -> bool:
    """Tells a slow server from a frozen one, by how long after the gap its waiting requests were answered.

    After a freeze, all of them are answered soon. On a slow server the last to come still take as long as the first, so
    the middle one ends about half a gap later, give or take the chance of when they came.
    """
    count = len(answered_after_s)
    middle_s = np.sort(answered_after_s)[count // 2]
    return bool(middle_s > gap_s / 2 * (1 - 1 / math.sqrt(count + _PRIOR_REPLIES)))
