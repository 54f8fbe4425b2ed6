"""Traffic so heavy that only a sample of it is diagnosed."""

import numpy as np
import pytest

from reports.analysis.diagnosis import blame, traffic
from reports.analysis.diagnosis.postmortem import diagnose
from telemetry.figures.scope import Scope
from telemetry.records import Outcome, Request, Run, RunSource, RunStatus
from telemetry.store.db import in_memory

T0, REQUESTS, RATE = 1_798_000_000, 120_000, 50


def _incidents(slow_spans_s):
    chance = np.random.default_rng(1)
    after_s, first_ms = np.arange(REQUESTS) / RATE, 22 * np.exp(chance.uniform(0, 3, REQUESTS))
    is_slow = sum((start_s <= after_s) & (after_s < start_s + 30) for start_s in (-99, *slow_spans_s))
    columns = after_s, first_ms, 9 * first_ms * (1 + 9 * is_slow), chance.integers(2, 300, REQUESTS)
    requests = [
        Request(str(at_s), T0 + at_s, "request", Outcome.OK, ttft_ms=ttft_ms, latency_ms=ms, output_tokens=tokens)
        for at_s, ttft_ms, ms, tokens in zip(*(column.tolist() for column in columns), strict=True)
    ]
    db, run = in_memory(), Run("day", RunSource.IMPORT, T0, RunStatus.FINISHED)
    db.insert("runs", "day", [run])
    db.insert("requests", "day", requests)
    return diagnose(db, [run], Scope.of(run)).incidents


@pytest.fixture(autouse=True)
def _small_sample(monkeypatch):
    monkeypatch.setattr(traffic, "MOST_ROWS", 6000)


@pytest.mark.e2e
def test_the_noise_of_a_sample_is_no_incident():
    assert _incidents([]) == []


@pytest.mark.e2e
def test_slow_spells_too_many_to_replay_still_get_their_cause():
    found = _incidents(range(200, 2400, 250))
    assert len(found) == 9
    assert {incident.cause.code for incident in found} <= {"slowdown", "unexplained"}
    assert sum(incident.cause.code == "slowdown" for incident in found) >= 9 - blame._MOST_UNSAMPLED
