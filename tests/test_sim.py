import itertools

import pytest

from loadgen.sim.engine import Engine, Sequence
from loadgen.sim.fpga_scheduler import Scheduler
from loadgen.traffic.prose import prose


def tokens_per_s(in_flight, prompt_tokens):
    engine, elapsed_s, numbers = Engine(max_sequences=16), 0.0, itertools.count()
    while elapsed_s < 600:
        while len(engine.running) + len(engine.waiting) < in_flight:
            engine.waiting.append(Sequence(prompt_tokens, 250, [next(numbers)]))
        elapsed_s += engine.step()[0]
    return engine.counters["output_tokens"] / elapsed_s


@pytest.mark.parametrize(
    ("prompt_tokens", "published"), [(200, {1: 36, 4: 82, 8: 109, 16: 150}), (4000, {4: 81, 8: 113, 16: 87})]
)
def test_the_engine_fits_the_published_table(prompt_tokens, published):
    simulated = {in_flight: tokens_per_s(in_flight, prompt_tokens) for in_flight in published}
    assert simulated == pytest.approx(published, rel=0.15)
    assert (simulated[16] > simulated[8]) == (published[16] > published[8])


def served(engine, *prompts):
    sequences = [Sequence.of(prompt, 400) for prompt in prompts]
    engine.waiting.extend(sequences)
    while engine.waiting or engine.running:
        engine.step()
    return [sequence.cached_tokens for sequence in sequences]


def test_the_prefix_cache_is_finite_and_a_full_one_preempts():
    engine, prompt = Engine(kv_tokens=2400), prose("a", 900)
    assert served(engine, prompt) == [0]
    assert served(engine, prompt + " and more")[0] > 800
    served(engine, *(prose(key, 900) for key in "bcd"))
    assert served(engine, prompt) == [0]
    assert engine.counters["preemptions"] > 0


def test_keystrokes_are_debounced_and_replaced():
    scheduler = Scheduler()
    scheduler.keystroke("c", "a", 0)
    scheduler.keystroke("c", "ab", 0.015)
    assert scheduler.take_batch(0.03) == []
    assert [work.prompt for work in scheduler.take_batch(0.036)] == ["ab"]


def test_enters_queue_eight_deep_and_batches_hold_sixteen_clients():
    scheduler = Scheduler()
    scheduler.keystroke("c", "dropped", 0)
    for number in range(1, 13):
        scheduler.enter("c", str(number), 0)
    assert [work.prompt for _ in range(12) for work in scheduler.take_batch(1)] == [str(n) for n in range(5, 13)]
    for number in reversed(range(20)):
        scheduler.enter(f"c{number}", "x", number)
    assert scheduler.queue_depth(99) == 4
    assert [work.client for work in scheduler.take_batch(99)] == [f"c{number}" for number in range(16)]
