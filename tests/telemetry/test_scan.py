"""The search for a stretch that differs, on made-up sequences."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from telemetry.scan import bursts, excursions, threshold_for


@settings(max_examples=150)
@given(st.lists(st.integers(-5, 5), max_size=40), st.integers(1, 12))
def test_climbs_are_apart_each_reaches_the_threshold_and_none_is_missed(scores, threshold):
    found = excursions(np.array(scores, float), threshold)
    assert all(sum(scores[first:stop]) >= threshold for first, stop in found)
    assert all(earlier.stop < later.first for earlier, later in itertools.pairwise(found))
    for first, stop in itertools.combinations(range(len(scores) + 1), 2):
        if sum(scores[first:stop]) >= threshold:
            assert any(excursion.first < stop and first < excursion.stop for excursion in found)


def test_a_calm_sequence_seldom_climbs():
    random, count = np.random.default_rng(1), 5000
    alarms = sum(bool(excursions(random.normal(size=count) - 0.5, threshold_for(count))) for _ in range(500))
    assert alarms <= 2


@pytest.mark.parametrize(("share", "length"), [(0.06, 3000), (0.25, 200), (0.9, 12)])
def test_a_burst_of_any_length_is_found_once(share, length):
    random, shares = np.random.default_rng(2), np.full(20_000, 0.005)
    shares[9000 : 9000 + length] = share
    hits = (random.random(len(shares)) < shares).astype(float)
    ((first, stop),) = bursts(hits, np.ones(len(hits)), 0.005, threshold_for(len(hits)))
    assert [first, stop] == pytest.approx([9000, 9000 + length], abs=length / 4)
