"""Months of readings are taken in blocks. That must give what sorting all of them gives."""

from random import Random

import pytest

from reports.analysis.diagnosis.postmortem import diagnose
from reports.to_json import to_json
from support.findings import spans
from support.rows import T0, plant
from telemetry.figures import readings
from telemetry.figures.replicas import replica_figures
from telemetry.figures.scope import Scope
from telemetry.records import Sample
from telemetry.store.db import in_memory

EDGE_S = T0 // readings.BLOCK_S * readings.BLOCK_S


def history(random, replica, has_start_time):
    """Steady work, with restarts and failed scrapes that favour the edges of blocks."""
    moments = [block * readings.BLOCK_S + random.choice([-2, 0, 2, 100]) for block in random.sample(range(1, 12), 4)]
    restarts = {at_s: random.choice([0, 20, 700]) for at_s in moments[:2]}
    gaps = {at_s: random.choice([4, 40, 400]) for at_s in moments[2:]}
    tokens, started_s, down_until_s, unread_until_s = 10_000, T0 - 5000, 0, 0
    for at_s in range(0, 12 * readings.BLOCK_S, 2):
        if at_s in restarts:
            tokens, started_s, down_until_s = 0, EDGE_S + at_s, at_s + restarts[at_s]
        unread_until_s = max(unread_until_s, at_s + gaps.get(at_s, 0))
        if at_s < down_until_s:
            yield Sample(EDGE_S + at_s, replica, False, error="no connection")
            continue
        tokens += random.randrange(100)
        if at_s >= unread_until_s:
            counts = {"output_tokens_total": tokens, "requests_total": tokens // 50, "running": random.randrange(9)}
            yield Sample(
                EDGE_S + at_s, replica, True, process_started_s=started_s if has_start_time else None, **counts
            )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.e2e
def test_blocks_give_the_same_figures_and_restarts(monkeypatch, seed):
    random = Random(seed)
    samples = [*history(random, "a", has_start_time=True), *history(random, "b", has_start_time=False)]
    whole, part = Scope(("run",)), Scope(("run",), EDGE_S + random.uniform(0, 900), EDGE_S + random.uniform(2000, 3600))

    def figures(in_blocks):
        monkeypatch.setattr(readings, "MOST_SORTED", 0 if in_blocks else len(samples))
        db = in_memory()
        run = plant(db, samples=samples)
        assert (readings.readings_in(db, whole).blocks is not None) == in_blocks
        findings = spans(to_json(diagnose(db, [run], whole)))
        return findings, [to_json(replica_figures(db, scope, None)) for scope in (whole, part)]

    assert figures(in_blocks=True) == figures(in_blocks=False)
