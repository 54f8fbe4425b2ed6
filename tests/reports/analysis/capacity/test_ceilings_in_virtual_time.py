"""Whole ceilings, from the journal to the conclusion, against servers whose capacity is known."""

import contextlib

import pytest

from reports.analysis.capacity.ceiling import conclude
from reports.analysis.capacity.results import SearchEnd, StepReason
from reports.analysis.capacity.search import NARROW_TO, Search
from reports.analysis.capacity.step import StepJudge, StepRules
from support.rows import T0
from support.virtual import Client, Clock, Queue, Replica
from telemetry.journal import JournalWriter, journal_path
from telemetry.records import Batch, LoadModel, Run
from telemetry.slo import parse_slo
from telemetry.store.loader import load_run


def find_ceiling(db, folder, clock, client, search, rules, set_level):
    """What `CeilingRunner` does, on the virtual clock."""
    run = Run(
        "run", "ceiling", T0, "running", settings={"load_model": search.unit, "slo": [s.text for s in rules.slos]}
    )
    steps = []
    with contextlib.closing(JournalWriter(journal_path(folder / "store", "run"), Batch(run=run))) as journal:
        while not isinstance(level := search.next_level(steps), SearchEnd):
            if drain := search.drain_before(level, steps):
                set_level(drain.level)
                while len(client.open) > drain.until_in_flight:
                    clock.run_until(clock.now_s + 1)
            set_level(level)
            judge, step = StepJudge(db, "run", rules, level, T0 + clock.now_s, 1), None
            while step is None:
                clock.run_until(clock.now_s + rules.shortest_s / 2)
                journal.append(client.take_batch())
                load_run(db, "run", [journal.path])
                step = judge.judge(T0 + clock.now_s)
            steps.append(step)
    return conclude(run, steps, level)


@pytest.mark.e2e
def test_a_queue_that_serves_25_a_second(db, tmp_path):
    client, rate = Client(clock := Clock(), Queue(clock, 0.04)), [1.0]

    def arrive():
        client.send()
        clock.at(clock.now_s + 1 / rate[-1], arrive)

    clock.at(0, arrive)
    rules = StepRules(LoadModel.RATE, [parse_slo("latency.p95<300ms")], 20, 80)
    found = find_ceiling(db, tmp_path, clock, client, Search(LoadModel.RATE, 18, 1000, True), rules, rate.append)
    assert 25 / NARROW_TO <= found.level <= 25 < found.first_failing
    assert (found.ended_by, found.steps[1].reason) == (SearchEnd.CONFIRMED, StepReason.GROWING_QUEUE)
    assert found.requests_per_s == pytest.approx(found.level, rel=0.01)


@pytest.mark.parametrize(
    ("prompt_tokens", "published", "falls_after"), [(200, [82, 109, 150], None), (47_700, [81, 113, 87], 8)]
)
@pytest.mark.e2e
def test_one_gb10_copy_gives_its_published_curve(db, tmp_path, prompt_tokens, published, falls_after):
    """The long prompts are cached contexts, of which sixteen just overflow the KV cache."""
    client = Client(clock := Clock(), Replica(clock, max_sequences=16))

    def keep_asking(visitor):
        client.send(prompt_tokens, 250, then=lambda: keep_asking(visitor), visitor=visitor)

    def add_users(level):
        for number in range(len(client.open), level):
            keep_asking(f"v{number}")

    search, rules = Search(LoadModel.USERS, 1, 16, False, [4, 8, 16]), StepRules(LoadModel.USERS, [], 120, 480)
    found = find_ceiling(db, tmp_path, clock, client, search, rules, add_users)
    assert [step.output_tokens_per_s for step in found.steps] == pytest.approx(published, rel=0.15)
    assert found.falls_after == falls_after
