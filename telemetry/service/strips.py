"""The timeline as a strip for each model and replica: its states end to end, coarse enough to draw."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from telemetry.scan import Floats
from telemetry.service.spells import FAULTS, WHOLE, Lane, State
from telemetry.service.timeline import Timeline

MOST_STRIPS = 24
_RESOLUTION = 500  # gaps of under one part in so many of the span are closed


class Stretch(NamedTuple):
    start_s: float
    end_s: float
    state: State


class Strip(NamedTuple):
    lane: Lane
    stretches: list[Stretch]
    has_requests: bool  # without them, a lane that seems idle may have been serving


def strips(timeline: Timeline, scraped: Sequence[str], start_s: float, end_s: float, model: str | None) -> list[Strip]:
    """Each service comes before its replicas. If there are too many, those with a fault are kept."""
    requests, lanes = timeline.requests, []
    for service in requests.services or [WHOLE]:
        replicas = requests.replicas_of(service) or (scraped if len(requests.services) < 2 else [])
        lanes.append(service)
        if len(replicas) > 1:
            lanes += [Lane(service.model, service.is_embedding, name) for name in replicas]
    lanes += [spell.lane for spell in timeline.spells if not any(map(spell.lane.contains, lanes))]
    lanes = [lane for lane in dict.fromkeys(lanes) if lane.covers_model(model)]
    troubled = {spell.lane for spell in timeline.spells}
    kept = sorted(lanes, key=lambda lane: lane not in troubled)[:MOST_STRIPS]
    return [_strip(timeline, lane, start_s, end_s) for lane in lanes if lane in kept]


def _strip(timeline: Timeline, lane: Lane, start_s: float, end_s: float) -> Strip:
    """Each state is painted over those before it in `layers`, so the worst state at each moment shows."""
    cells = timeline.requests.cells
    is_own = timeline.requests.on(lane, cells)
    is_served = is_own & (cells.served > 0)
    spells = [spell for spell in timeline.spells if spell.lane.contains(lane)]
    layers = {
        State.UNKNOWN: _as_array([(start_s, end_s)]),
        State.IDLE: _as_array(timeline.known_s),
        State.SERVING: np.column_stack((cells.first_served_s[is_served], cells.last_ended_s[is_served])),
        **{state: _as_array((one.start_s, one.end_s) for one in spells if one.state is state) for state in FAULTS},
    }
    joined = [_joined(spans_s, (end_s - start_s) / _RESOLUTION).clip(start_s, end_s) for spans_s in layers.values()]
    edges_s = np.unique(np.concatenate(joined))
    topmost = np.zeros(len(edges_s) - 1, int)
    for layer, spans_s in enumerate(joined):
        for first, stop in np.searchsorted(edges_s, spans_s).tolist():
            topmost[first:stop] = layer
    changes, states = [*np.flatnonzero(np.diff(topmost, prepend=-1)).tolist(), len(topmost)], list(layers)
    stretches = [
        Stretch(float(edges_s[first]), float(edges_s[stop]), states[topmost[first]])
        for first, stop in itertools.pairwise(changes)
    ]
    return Strip(lane, stretches, bool(is_own.any()))


def _as_array(spans_s: Iterable[tuple[float, float]]) -> Floats:
    return np.array(list(spans_s), float).reshape(-1, 2)


def _joined(spans_s: Floats, apart_s: float) -> Floats:
    if not len(spans_s):
        return spans_s
    starts_s, ends_s = spans_s[np.argsort(spans_s[:, 0])].T
    reach_s = np.maximum.accumulate(ends_s)
    breaks = np.flatnonzero(starts_s[1:] - reach_s[:-1] > apart_s)
    return np.column_stack((starts_s[np.append(0, breaks + 1)], reach_s[np.append(breaks, -1)]))
