"""The fit, on the times of a real llama-server with one CPU thread."""

import pytest

from perfmodel.evidence import Episode, Reading, Span
from perfmodel.fit import fit
from perfmodel.settings import DEFAULTS, Server
from perfmodel.work import Ask, Session

# By the number of users, who each sent 24 new tokens at once: the time to the first token, and for each later one.
ON_A_CPU_S = {1: (0.385, 0.024), 2: (0.305, 0.046), 4: (0.600, 0.090)}


def fitted(times_s):
    episodes = []
    for users, (first_s, token_s) in 4 * list(times_s.items()):
        asks = [Ask(48, 32, cached_tokens=24) for _ in range(users)]
        readings = [Reading(Span.FIRST_TOKEN, asks, first_s), Reading(Span.DECODE, asks, token_s)]
        episodes.append(Episode([Session(0, [ask]) for ask in asks], readings))
    return fit(episodes, DEFAULTS[Server.LLAMA_CPP], {}).cost


def test_a_batch_too_small_for_blas_does_not_bend_the_cost_of_large_ones():
    cost = fitted(ON_A_CPU_S)
    first_s = [cost.request_s + cost.of_step_s(24 * users, 24 * users, 0, 0, 0) for users in (1, 2, 8)]
    assert first_s == pytest.approx([0.385, 0.305, 1.19], rel=0.1)  # 8 users were measured on the same server
    assert cost.of_step_s(8, 0, 8, 500, 0) == pytest.approx(0.179, rel=0.05)


def test_a_server_with_one_way_to_read_a_prompt_is_given_no_other():
    assert fitted(ON_A_CPU_S | {1: (0.16, 0.024)}).small_batch_token_s == 0
