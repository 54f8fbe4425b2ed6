"""When a lane held requests and gave no output.

A lane shows life when it gives a first token, ends a reply, or keeps a stream flowing. A gap in those signs is a
silence if requests waited through it for longer than their patience, and no work in hand excuses it. A queue that still
moves has no such gap.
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
ENOUGH_EVIDENCE, FAR_OVERDUE = 3, 2
_THAW_DOUBT = 4
_BEYOND_DOUBT = 10  # times what its work could excuse, which on a fast server is less than the least patience
SAME_PAUSE_SHARE = 0.8
_HELD_S = 1


@dataclass
class Silence:
    start_s: float
    end_s: float
    evidence: float
    named_evidence: float  # from the requests that name their replica
    excused_by: int | None  # the row whose own work may have taken all that time
    overdue: Indexes  # rows
    held: Indexes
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
    first, stop = (
        np.searchsorted(ends_s, cells.from_s + least_s),
        np.searchsorted(starts_s, cells.until_s - least_s, "right"),
    )
    return may_be_own & (cells.longest_silence_s >= least_s) & (first < stop)


def silences(rows: Rows, waits: Waits, is_own: Mask, may_be_own: Mask, limits: Limits) -> Iterator[Silence]:
    starts_s, ends_s = gaps_between(*_signs_of_life(rows, is_own, limits), limits.outage_s)
    waits = waits[(is_own | may_be_own & ~rows.is_ok)[waits.row]]
    long = waits[waits.length_s > waits.patience_s]
    if not len(long.row):
        return
    reach_s = np.maximum.accumulate(waits.to_s)
    is_tried = touches(starts_s, ends_s, *covered(long.from_s, long.to_s)) & (ends_s - starts_s > long.patience_s.min())
    for from_s, to_s in zip(starts_s[is_tried].tolist(), ends_s[is_tried].tolist(), strict=True):
        near = np.arange(np.searchsorted(reach_s, from_s, "right"), np.searchsorted(waits.from_s, to_s))
        near = near[waits.to_s[near] > from_s]
        if (np.minimum(waits.to_s[near], to_s) - np.maximum(waits.from_s[near], from_s) > waits.patience_s[near]).any():
            yield from _within(rows, waits[near], from_s, to_s, limits)


def covered(from_s: Floats, to_s: Floats) -> tuple[Floats, Floats]:
    starts_s, ends_s = gaps_between(from_s, to_s, 0)
    return ends_s[:-1], starts_s[1:]


def _signs_of_life(rows: Rows, is_own: Mask, limits: Limits) -> tuple[Floats, Floats]:
    began, ended = is_own & ~np.isnan(rows.first_s), is_own & rows.is_ok
    # The longest pause of a reply that fell silent for good is that last silence.
    is_flowing = (rows.pause_s < limits.outage_s) | (rows.pause_s > rows.last_output_s - rows.first_s) & ~rows.is_ok
    last_s = np.fmax(rows.first_s, rows.last_output_s)
    flowed_s = np.where(is_flowing, last_s, rows.first_s)
    return (
        np.concatenate((rows.first_s[began], last_s[began], rows.end_s[ended])),
        np.concatenate((flowed_s[began], last_s[began], rows.end_s[ended])),
    )


def _within(rows: Rows, waits: Waits, from_s: float, to_s: float, limits: Limits) -> Iterator[Silence]:
    """In one gap."""
    is_placed = waits.length_s >= waits.to_s - waits.from_s - 1e-3
    # A stream whose longest pause is far longer than this gap had that pause at another time.
    waits = waits[is_placed | (to_s - from_s >= SAME_PAUSE_SHARE * waits.length_s)]
    # One that was overdue already while others were being served was lost, and shows no silence.
    waits = waits[rows.is_ok[waits.row] | (waits.phase == Phase.PAUSE) | (waits.from_s + waits.patience_s >= from_s)]
    if not len(waits.row):
        return
    is_pause = waits.length_s < waits.to_s - waits.from_s - 1e-3
    if is_pause.any() and (spare_s := to_s - from_s - float(waits.length_s[is_pause].min())) > 0:
        # Those streams flowed for the rest of the gap. A first token that ends it says where, or else nothing does.
        ends_it = ((waits.phase == Phase.FIRST_TOKEN) & (waits.to_s <= to_s)).any()
        from_s, to_s = (from_s + spare_s, to_s) if ends_it else (from_s + spare_s / 2, to_s - spare_s / 2)
        waits = waits[(waits.from_s < to_s) & (waits.to_s > from_s)]
    since_s, until_s = np.maximum(waits.from_s, from_s), np.minimum(waits.to_s, to_s)
    # Requests far apart show only that each of them hung.
    for start_s, end_s in zip(*covered(since_s, until_s), strict=True):
        is_in = (since_s >= start_s) & (until_s <= end_s)
        if silence := _judged(rows, waits[is_in], float(start_s), float(end_s), math.isfinite(to_s)):
            yield silence


def _judged(rows: Rows, waits: Waits, start_s: float, end_s: float, is_over: bool) -> Silence | None:
    since_s = np.maximum(waits.from_s, start_s)
    waited_s = np.minimum(waits.to_s, end_s) - since_s
    is_overdue = waited_s > waits.patience_s
    if not is_overdue.any():
        return None
    # Whatever came before the first was overdue may have kept the lane busy, as a very long prompt does.
    is_early = since_s <= (since_s + waits.patience_s)[is_overdue].min()
    excused_until_s = np.where(is_early, since_s + waits.excuse_s, 0)
    is_mid_stream = waits.phase == Phase.PAUSE
    is_served = rows.is_ok[waits.row]
    # After a freeze, all that it held are soon answered. On a slow server those that came last still take as long.
    if is_served[is_overdue].all() and not is_mid_stream[is_overdue].any():
        later_s = np.sort(waits.to_s[is_served] - end_s)
        # There the middle one would end after half as long again, give or take the chance of when they came.
        if later_s[len(later_s) // 2] > (end_s - start_s) / 2 * (1 - 1 / math.sqrt(len(later_s) + _THAW_DOUBT)):
            return None
    times = np.maximum(waited_s / np.minimum(waits.patience_s, _BEYOND_DOUBT * waits.excuse_s), 1)
    weights = np.where(is_overdue, np.minimum(FAR_OVERDUE, 1 + np.log2(times)) + is_mid_stream, 0)
    return Silence(
        start_s=start_s,
        end_s=end_s,
        evidence=float(weights.sum()),
        named_evidence=float(weights[rows.replica[waits.row] != UNNAMED].sum()),
        excused_by=int(waits.row[excused_until_s.argmax()]) if end_s <= excused_until_s.max() else None,
        overdue=np.unique(waits.row[is_overdue]),
        held=np.unique(waits.row[(waited_s >= _HELD_S) & ~rows.is_failed[waits.row]]),
        is_over=is_over,
    )
