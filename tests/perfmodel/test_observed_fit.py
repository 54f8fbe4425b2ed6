"""The quick fit, on a server whose costs and seats are known."""

import heapq

import numpy as np
import pytest

from perfmodel.observed import Observed, Term
from perfmodel.observed_fit import Readings, fit_observed

PROMPT_TOKEN_S, STEP_S, SEATS = 0.001, 0.02, 4


def observed(seed, slower):
    random, free_s, rows = np.random.default_rng(seed), [0.0] * SEATS, []
    prompts, outputs = random.lognormal(6, 0.6, 1500).round(), random.lognormal(4, 0.5, 1500).round() + 2
    for n, sent_s in enumerate(np.cumsum(random.exponential(1, 1500))):
        factor = (slower if 400 <= n < 900 else 1) * random.lognormal(0, 0.05)
        first_s = max(sent_s, heapq.heappop(free_s)) + factor * PROMPT_TOKEN_S * prompts[n]
        heapq.heappush(free_s, end_s := first_s + factor * STEP_S * (outputs[n] - 1))
        rows.append((sent_s, np.nan, first_s, end_s))
    yes = np.ones(1500, bool)
    return Observed(*np.array(rows).T, prompts, 0 * prompts, outputs, np.zeros(1500, np.intp), ~yes, yes, yes)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("slower", [1, 2, 8])
def test_an_incident_teaches_the_fit_nothing(seed, slower):
    fit = fit_observed(seen := observed(seed, slower))
    _, logs = Readings.of(seen, fit.work).log_ratios(fit.costs_s)
    assert fit.seats == SEATS
    assert fit.costs_s[[Term.STEP, Term.PROMPT_TOKEN]] == pytest.approx([STEP_S, PROMPT_TOKEN_S], rel=0.2)
    assert np.exp(np.median(logs[400:900]) - np.median(logs[:400])) == pytest.approx(slower, rel=0.15)
