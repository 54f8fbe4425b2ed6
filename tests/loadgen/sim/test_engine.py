import itertools

import pytest

from loadgen.sim.engine import Engine, Sequence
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
