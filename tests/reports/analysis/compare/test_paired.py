from random import Random

import pytest

from reports.analysis.compare.runs import compare_runs
from support.rows import T0
from telemetry.records import Outcome, Request, Run, RunSource, RunStatus


def replay(db, name, slow, noise_seed, checksum=1):
    """The same 747 requests, whose own sizes rise and fall through the run. The `slow` ones wait for a seat."""
    traffic, noise, requests = Random(0), Random(noise_seed), []
    for number in range(747):
        size = traffic.lognormvariate(0, 0.3) * (1 + number // 125 % 3)
        ttft_ms = 200 * size * noise.lognormvariate(0, 0.02) + (noise.uniform(2000, 6000) if number in slow else 0)
        times = {"ttft_ms": ttft_ms, "latency_ms": ttft_ms + 20_000 * size * noise.lognormvariate(0, 0.01)}
        requests.append(Request(f"{name}{number}", T0 + number, "replay", Outcome.OK, f"{name}-t{number}-1", **times))
    settings = {"load_model": "trace", "trace_checksum": checksum}
    run = Run(name, RunSource.RUN, T0, RunStatus.FINISHED, started_at=T0, ended_at=T0 + 800, settings=settings)
    db.insert("runs", name, [run])
    db.insert("requests", name, requests)
    return run


@pytest.mark.e2e
def test_157_slow_first_tokens_against_14_is_a_change(db):
    eight, twelve = replay(db, "a", range(300, 457), 1), replay(db, "b", range(380, 394), 2)
    found = compare_runs(db, eight, twelve)
    tally = next(tally for tally in found.pairing.tallies if tally.timing.key == "ttft_ms")
    assert (found.verdict, compare_runs(db, twelve, eight).verdict) == ("better", "worse")
    assert (found.pairing.requests, tally.slower_in_b) == (747, 0) and tally.slower_in_a >= 143

    other_traffic = compare_runs(db, eight, replay(db, "c", range(380, 394), 2, checksum=2))
    assert (other_traffic.pairing, other_traffic.verdict) == (None, "unknown")


@pytest.mark.parametrize("seed", range(3))
def test_two_replays_on_one_server_are_the_same(db, seed):
    assert compare_runs(db, replay(db, "a", (), seed), replay(db, "b", (), seed + 10)).verdict == "same"


@pytest.mark.parametrize(("output_tokens", "verdict"), [(100, "better"), (50, "worse")])
def test_a_slower_pace_is_no_harm_only_if_equal_replies_end_sooner(db, output_tokens, verdict):
    eight, twelve = replay(db, "a", range(747), 1), replay(db, "b", (), 2)
    for name, tokens, tpot_ms in (("a", 100, 10), ("b", output_tokens, 13)):
        times = f"tpot_ms = {tpot_ms}, output_tokens = {tokens}, latency_ms = ttft_ms + {tpot_ms * tokens}"
        db.execute(f"UPDATE requests SET {times} WHERE run_id = ?", name)
    assert compare_runs(db, eight, twelve).verdict == verdict


def test_steady_times_that_all_rise_are_worse(db):
    runs = replay(db, "a", (), 1), replay(db, "b", (), 2)
    db.execute("UPDATE requests SET ttft_ms = if(run_id = 'a', 100, 110) + latency_ms % 1")
    assert [c.verdict for c in compare_runs(db, *runs).changes if c.metric.key.startswith("ttft")] == ["worse"] * 2
