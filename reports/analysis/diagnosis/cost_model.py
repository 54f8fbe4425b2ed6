"""How a time grows with a request's size and with the load that it met.

    time = (fixed + each size times its own rate) x (1 + each load times its own slope)

The fit compares each request only with its neighbours in time on the same replica. Whatever slowed them all, such as an
incident, then drops out and teaches the model nothing. It minimises a Cauchy loss on the logs by Gauss-Newton steps,
so that single outliers teach it little either. The level is left to the caller.
"""

from dataclasses import dataclass

import numpy as np

from telemetry.scan import Floats, Indexes, deviation

_NEIGHBOURS, _MOST_BLOCKS = 24, 200
_STEPS, _DAMPING, _LONGEST_STEP = 20, 0.02, 0.7
_CAUCHY_DEVIATIONS, _LEAST_DEVIATION = 2.4, 0.05
_SMALLEST_PERCENT, _LEAST_SPREAD_SHARE = 2, 0.1
_FIRST_SLOPE, _STEEPEST_SLOPE = 0.1, 1.0  # at the steepest, requests take turns


@dataclass
class CostModel:
    for_size: Floats  # each request's cost alone, up to one factor for them all
    slopes: Floats


def fit_cost(times: Floats, sizes: list[Floats], loads: list[Floats], replica: Indexes) -> CostModel:
    terms = np.column_stack([np.ones(len(times)), *map(_above_the_smallest, sizes)])
    rows, block = _blocks(replica)
    logs, own_terms, own_loads = np.log(times[rows]), terms[rows], np.column_stack(loads)[rows]
    rates, slopes = slice(terms.shape[1]), slice(terms.shape[1], None)
    # Fitting the logs of the rates and the slopes keeps them above zero.
    fitted = np.append(np.zeros(terms.shape[1]), np.log([_FIRST_SLOPE] * len(loads)))
    weights = np.ones(len(rows))

    def within_blocks(values: Floats) -> Floats:
        return values - (np.bincount(block, weights * values) / np.bincount(block, weights))[block]

    for _ in range(_STEPS):
        parts, crowding = own_terms * np.exp(fitted[rates]), own_loads * np.exp(fitted[slopes])
        alone, crowded = parts.sum(axis=1), 1 + crowding.sum(axis=1)
        misses = within_blocks(logs - np.log(alone * crowded))
        weights = 1 / (1 + (misses / (_CAUCHY_DEVIATIONS * max(deviation(misses), _LEAST_DEVIATION))) ** 2)
        gradients = np.column_stack([within_blocks(g) for g in (*(parts.T / alone), *(crowding.T / crowded))])
        weighted = gradients.T * weights
        step = np.linalg.solve(weighted @ gradients + _DAMPING * np.eye(len(fitted)), weighted @ misses)
        fitted += step / max(1, np.abs(step).max() / _LONGEST_STEP)
        fitted[slopes] = np.minimum(fitted[slopes], np.log(_STEEPEST_SLOPE))
    return CostModel(terms @ np.exp(fitted[rates]), np.exp(fitted[slopes]))


def _above_the_smallest(size: Floats) -> Floats:
    """A size in bytes includes an envelope, which may be most of it and takes no time."""
    above = np.maximum(0, size - np.percentile(size, _SMALLEST_PERCENT))
    above /= max(float(above.mean()), _LEAST_SPREAD_SHARE * float(size.mean()), 1)
    return above


def _blocks(replica: Indexes) -> tuple[Indexes, Indexes]:
    """Rows to fit on, and the block of neighbours that each belongs to."""
    rows = np.argsort(replica, kind="stable")
    block = np.arange(len(rows)) // _NEIGHBOURS
    kept = block % (block[-1] // _MOST_BLOCKS + 1) == 0
    rows, block = rows[kept], block[kept]
    is_new = (np.diff(block, prepend=-1) != 0) | (np.diff(replica[rows], prepend=replica[rows[0]]) != 0)
    return rows, np.cumsum(is_new) - 1
