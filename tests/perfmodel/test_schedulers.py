"""Each server's rules, on costs that make the times easy to work out by hand."""

import math
from random import Random

import pytest

from perfmodel.cost import Cost
from perfmodel.figures import records_of
from perfmodel.replay import replay
from perfmodel.scheduler.base import JobState
from perfmodel.scheduler.batching import BatchingScheduler
from perfmodel.settings import DEFAULTS, Routing, Server, Settings
from perfmodel.work import Ask, Session, Workload, prefix_of

PLAIN = Cost(step_s=1)
LLAMA = {"server": Server.LLAMA_CPP, "block_tokens": 1}


def replayed(*arrivals, cost=PLAIN, **settings):
    """Each is a time and its session's requests."""
    return replay(Workload([Session(at_s, asks) for at_s, *asks in arrivals]), Settings(**settings), cost)


def times(found):
    return [(job.first_s, job.ended_s) for job in found.jobs]


def with_texts(*texts, output_tokens=2, **fields):
    return Ask(sum(tokens for _, tokens in texts), output_tokens, prefix_of(texts), **fields)


def test_a_long_prompt_is_read_a_budget_at_a_time_and_later_ones_wait_for_it():
    assert times(replayed((0, Ask(250, 3)), (0, Ask(10, 1)), token_budget=100)) == [(3, 5), (3, 3)]


def test_a_threshold_on_long_prefills_lets_a_short_prompt_past():
    found = replayed((0, Ask(250, 3)), (0, Ask(10, 1)), token_budget=100, long_prefill_tokens=50)
    assert times(found) == [(5, 7), (1, 1)]


def test_requests_past_the_limit_wait_for_a_seat():
    assert times(replayed(*[(0, Ask(5, 4))] * 3, max_seqs=2)) == [(1, 4), (1, 4), (5, 8)]


@pytest.mark.parametrize(("settings", "first_s"), [({}, 5), (LLAMA, 4)])
def test_vllm_has_already_chosen_its_next_step_when_a_request_comes(settings, first_s):
    assert replayed((0, Ask(5, 50)), (2.5, Ask(5, 1)), **settings).jobs[1].first_s == first_s


def test_a_decoder_gets_one_token_for_each_chunk_of_anothers_prompt():
    cost = Cost(step_s=0.01, prompt_token_s=0.001)
    found = replayed((0, Ask(1, 100)), (0.1, Ask(3000, 1)), cost=cost, token_budget=1001)
    assert records_of(found, math.inf)[0].max_gap_ms == pytest.approx(1010)


def test_speculation_spends_the_budget_and_gains_the_accepted_tokens():
    found = replayed((0, Ask(1, 101)), (0.5, Ask(60, 1)), token_budget=25, draft_tokens=4, tokens_per_step=2.5)
    assert times(found) == [(1, 41), (5, 5)]


def test_a_full_kv_cache_preempts_the_last_admitted_which_goes_on_later():
    found = replayed((0, Ask(40, 30)), (0, Ask(40, 30)), kv_tokens=100)
    assert times(found) == [(1, 30), (1, 50)]
    assert (found.schedulers[0].preemptions, records_of(found, math.inf)[1].max_gap_ms) == (1, 21_000)


def test_a_prompt_waits_until_all_of_it_fits_and_one_that_never_can_is_refused():
    found = replayed((0, Ask(60, 5)), (0, Ask(60, 1)), (0, Ask(100, 1)), kv_tokens=100)
    assert (found.jobs[1].first_s, found.jobs[2].state) == (6, JobState.REFUSED)


def test_running_requests_hold_a_shared_prefix_once():
    asks = [(0, with_texts((1, 800), (own, 20))) for own in (2, 3, 4)]
    assert [job.first_s for job in replayed(*asks, kv_tokens=1000).jobs] == [1, 1, 1]


def test_the_cache_has_whole_blocks_of_the_prompt_and_its_reply_until_they_are_evicted():
    first, second = with_texts((1, 100), output_tokens=50, reply_text=7), with_texts((1, 100), (7, 50), (8, 10))
    for between, cached in ((10, 144), (200, 96), (290, 0)):
        found = replayed((0, first), (100, Ask(between, 1)), (200, second), kv_tokens=300)
        assert found.jobs[2].cached_tokens == cached


def test_llama_cpps_busy_slots_share_nothing_and_an_idle_one_keeps_its_prompt():
    asks = [(at_s, with_texts((1, 100), (own, 10))) for own, at_s in enumerate((0, 0, 50), 2)]
    assert [job.cached_tokens for job in replayed(*asks, max_seqs=2, **LLAMA).jobs] == [0, 0, 100]


def test_llama_cpp_finds_an_older_prompt_in_ram():
    asks = [(10 * n, with_texts((text, 100), (10 + n, 5))) for n, text in enumerate((1, 2, 1))]
    assert replayed(*asks, max_seqs=1, **LLAMA).jobs[2].cached_tokens == 100


def test_llama_cpp_fails_every_running_request_when_its_kv_cache_is_full():
    found = replayed(*[(0, Ask(40, 30))] * 3, max_seqs=2, kv_tokens=100, **LLAMA)
    assert [job.state for job in found.jobs] == [JobState.FAILED, JobState.FAILED, JobState.SERVED]


def test_the_fpgas_ceiling_is_plain_queueing_in_whole_ticks():
    sessions = (Session(0, [Ask(1, 100)]) for _ in range(6000))
    found = replay(Workload(sessions, [(0, math.inf)] * 2000), DEFAULTS[Server.FPGA], Cost(decoder_s=1 / 21_300))
    assert found.jobs[-1].ended_s - found.jobs[-1].sent_s == pytest.approx(2000 / 16 * 0.08)


def test_a_keystroke_replaces_the_last_and_an_answered_one_makes_enter_a_blit():
    keys = [Ask(1, 100, pause_s=pause_s, is_keystroke=True) for pause_s in (0, 0.005)]
    for pause_s, fates in ((1, [JobState.SERVED]), (0.001, [JobState.SUPERSEDED, JobState.SERVED])):
        visit = Session(0, [*keys, Ask(1, 100, pause_s=pause_s, is_blit_if_answered=True)])
        found = replay(Workload([visit]), DEFAULTS[Server.FPGA], Cost(decoder_s=5e-5))
        assert [job.state for job in found.jobs] == [JobState.SUPERSEDED, *fates]


@pytest.mark.parametrize(("routing", "replicas"), [(Routing.LEAST_CONN, [0, 1, 1]), (Routing.ROUND_ROBIN, [0, 1, 0])])
def test_routing(routing, replicas):
    found = replayed((0, Ask(1, 99)), (1, Ask(1, 1)), (9, Ask(1, 1)), replicas=2, routing=routing)
    assert [job.replica for job in found.jobs] == replicas


def test_sticky_routing_keeps_a_sessions_cache():
    turns = [with_texts((1, 160), (2, 16 * turn)) for turn in range(1, 3)]
    cached = [replayed((0, *turns), replicas=2, routing=routing).jobs[1].cached_tokens for routing in Routing]
    assert cached == [0, 0, 176]


def test_a_turn_waits_for_its_pause_and_its_subagents():
    first = Ask(1, 2, subagents=[[Ask(1, 10)], [Ask(1, 30)]])
    found = replayed((0, first, Ask(1, 1, pause_s=5, awaits=[0])), **LLAMA)
    assert [job.sent_s for job in found.jobs] == [0, 2, 2, 17]


def test_a_client_that_leaves_frees_its_seat():
    found = replayed((0, Ask(1, 1000, patience_s=4.5)), (0, Ask(1, 1)), max_seqs=1)
    assert (found.jobs[0].state, found.jobs[1].first_s) == (JobState.ABANDONED, 6)


@pytest.mark.parametrize("seed", range(40))
def test_steps_taken_together_give_the_times_of_steps_taken_one_by_one(seed, monkeypatch):
    random = Random(seed)
    arrivals = [
        (at_s, *(
            with_texts(
                (random.randrange(3), 60), (random.randrange(99), random.randrange(1, 400)),
                output_tokens=random.randrange(1, 200), pause_s=random.random(),
                patience_s=random.choice([None, None, 2 * random.random()]),
            )
            for _ in range(random.randrange(1, 4))
        ))
        for at_s in sorted(random.uniform(0, 20) for _ in range(20))
    ]  # fmt: skip
    settings = {
        "cost": Cost(0.01, 0.02, 1e-4, 1e-3, 1e-6, 1e-8, 0.005, 1e-4, 0.01),
        "server": random.choice([Server.VLLM, Server.LLAMA_CPP]),
        "max_seqs": random.randrange(1, 12),
        "token_budget": random.choice([64, 2048]),
        "long_prefill_tokens": random.choice([0, 32]),
        "kv_tokens": random.choice([None, 700, 2000]),
        "replicas": random.randrange(1, 3),
        "tokens_per_step": random.choice([1, 2.5]),
    }
    together, begin = replayed(*arrivals, **settings), BatchingScheduler.begin
    monkeypatch.setattr(BatchingScheduler, "begin", lambda own, s: (setattr(own, "most_steps", 1), begin(own, s))[1])
    singly = replayed(*arrivals, **settings)
    assert [job.ended_s for job in together.jobs] == pytest.approx([job.ended_s for job in singly.jobs])
    assert len(together.jobs) == sum(len(arrival) - 1 for arrival in arrivals)
    assert all(job.state is not JobState.OPEN for job in together.jobs)
    assert [scheduler.held_tokens for scheduler in together.schedulers] == pytest.approx([0] * settings["replicas"])
    assert sum(len(own.history) for own in together.schedulers) < sum(len(own.history) for own in singly.schedulers)
