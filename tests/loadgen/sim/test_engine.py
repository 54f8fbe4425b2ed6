import itertools

import pytest

from loadgen.sim.engine import Engine, ask_of
from loadgen.traffic.prose import prose
from perfmodel.work import Ask


def tokens_per_s(in_flight, prompt_tokens, output_tokens=250, counter="output_tokens"):
    engine, elapsed_s, numbers = Engine(max_sequences=16), 0.0, itertools.count()
    while elapsed_s < 600:
        while len(engine.scheduler.running) + len(engine.scheduler.waiting) < in_flight:
            engine.add(Ask(prompt_tokens, output_tokens, [(next(numbers), prompt_tokens)]))
        elapsed_s += engine.step()[0]
    return engine.counters[counter] / elapsed_s


def test_the_engine_fits_the_published_table():
    published = {1: 36, 4: 82, 8: 109, 16: 150}
    assert {in_flight: tokens_per_s(in_flight, 200) for in_flight in published} == pytest.approx(published, rel=0.1)


def test_it_reads_long_prompts_as_fast_as_the_median_gb10():
    assert tokens_per_s(5, 8192, 1, "prompt_tokens") == pytest.approx(5245, rel=0.05)


def served(engine, *prompts):
    jobs = [engine.add(ask_of(prompt, 400)) for prompt in prompts]
    while engine.has_work:
        engine.step()
    return [job.cached_tokens for job in jobs]


def test_the_prefix_cache_is_finite_and_a_full_one_preempts():
    engine, prompt = Engine(kv_tokens=2400), prose("a", 900)
    assert served(engine, prompt) == [0]
    assert served(engine, prompt + " and more")[0] > 800
    served(engine, *(prose(key, 900) for key in "bcd"))
    assert served(engine, prompt) == [0]
    assert engine.counters["preemptions"] > 0
    assert engine.counters["output_tokens"] == 6 * 400
