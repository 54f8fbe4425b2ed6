"""How a time grows with a request's size and with the load that it met.

    time = (fixed + each size times its own rate) x (1 + slope x load)

The fit compares each request only with its neighbours in time on the same replica. Whatever slowed them all, such as an
incident, then drops out and teaches the model nothing. It minimises a Cauchy loss on the logs by Gauss-Newton steps,
so that single outliers teach it little either. The level is left to the caller.
"""

from dataclasses import dataclass

import numpy as np

from reports.analysis.diagnosis.scan import Floats, Indexes, deviation

_NEIGHBOURS, _MOST_BLOCKS = 24, 200
_STEPS, _DAMPING, _LONGEST_STEP = 25, 0.02, 0.7
_CAUCHY_DEVIATIONS, _LEAST_DEVIATION = 2.4, 0.05
_FIRST_SLOPE, _STEEPEST_SLOPE = 0.1, 1.0  # at the steepest, requests take turns


@dataclass
class CostModel:
    for_size: Floats  # each request's cost alone, up to one factor for them all
    slope: float


def fit_cost(times: Floats, sizes: list[Floats], load: Floats, replica: Indexes) -> CostModel:
    terms = np.column_stack([np.ones(len(times)), *(size / max(float(np.median(size)), 1) for size in sizes)])
    rows, block = _blocks(replica)
    logs, own_terms, own_load = np.log(times[rows]), terms[rows], load[rows]
    # Fitting the logs of the rates and the slope keeps them above zero.
    fitted = np.append(np.zeros(terms.shape[1]), np.log(_FIRST_SLOPE))
    weights = np.ones(len(rows))

    def within_blocks(values: Floats) -> Floats:
        return values - (np.bincount(block, weights * values) / np.bincount(block, weights))[block]

    for _ in range(_STEPS):
        parts, crowding = own_terms * np.exp(fitted[:-1]), np.exp(fitted[-1]) * own_load
        alone = parts.sum(axis=1)
        misses = within_blocks(logs - np.log(alone) - np.log1p(crowding))
        weights = 1 / (1 + (misses / (_CAUCHY_DEVIATIONS * max(deviation(misses), _LEAST_DEVIATION))) ** 2)
        gradients = np.column_stack([within_blocks(g) for g in (*(parts.T / alone), crowding / (1 + crowding))])
        weighted = gradients.T * weights
        step = np.linalg.solve(weighted @ gradients + _DAMPING * np.eye(len(fitted)), weighted @ misses)
        fitted += step / max(1, np.abs(step).max() / _LONGEST_STEP)
        fitted[-1] = min(fitted[-1], np.log(_STEEPEST_SLOPE))
    return CostModel(terms @ np.exp(fitted[:-1]), float(np.exp(fitted[-1])))


def _blocks(replica: Indexes) -> tuple[Indexes, Indexes]:
    """Rows to fit on, and the block of neighbours that each belongs to."""
    rows = np.argsort(replica, kind="stable")
    block = np.arange(len(rows)) // _NEIGHBOURS
    kept = block % (block[-1] // _MOST_BLOCKS + 1) == 0
    rows, block = rows[kept], block[kept]
    is_new = (np.diff(block, prepend=-1) != 0) | (np.diff(replica[rows], prepend=replica[rows[0]]) != 0)
    return rows, np.cumsum(is_new) - 1
