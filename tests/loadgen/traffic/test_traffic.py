"""The pure parts of the load: arrivals, prompts, typing and tool calls."""

import itertools
import math
import statistics
from os.path import commonpath
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadgen.traffic import prose, tools, typist
from loadgen.traffic.arrivals import Stage, arrival_times, deal
from loadgen.traffic.calibration import Calibration
from telemetry.wire.tool_calls import call_problem, offered_schemas


def test_constant_arrivals_follow_ramp_pause_and_spike():
    times = list(arrival_times([Stage(0, 10, 10), Stage(0, 0, 5), Stage(100, 100, 1)], "constant", Random(0)))
    assert [sum(a <= t < b for t in times) for a, b in ((0, 5), (5, 10), (10, 15), (15, 16))] == [13, 37, 0, 100]


@pytest.mark.parametrize(("pattern", "spread"), [("poisson", 1), ("bursty", 2)])
def test_random_arrivals_keep_the_rate(pattern, spread):
    times = list(itertools.islice(arrival_times([Stage(50, 50)], pattern, Random(1)), 20_000))
    gaps = [b - a for a, b in itertools.pairwise(times)]
    assert (statistics.mean(gaps) * 50, statistics.stdev(gaps) * 50) == pytest.approx((1, spread), rel=0.05)


def test_a_few_users_get_the_right_mix():
    assert sorted(itertools.islice(deal([3, 1]), 4)) == [0, 0, 0, 1]


@given(st.integers(1, 3000), st.integers(0, 3000))
def test_equal_block_ids_give_equal_prefixes(pieces, more):
    def text(ids, length, salt="s"):
        return "".join(prose.blocks(salt, ids[: math.ceil(length / 512)], 512, length))

    short = text(range(20), pieces)
    assert text(range(20), pieces + more).startswith(short)
    assert len(short.replace(".", " .").replace(",", " ,").replace("?", " ?").split()) == pieces
    assert len(commonpath([text(range(20), 3000), text(range(20), 3000, "another run")])) < 80


def test_calibration_learns_ratio_and_template_and_ignores_nonsense():
    calibration = Calibration()
    calibration.observe(2000, 32, "usage")
    assert calibration.prompt_pieces(500) == 500
    for pieces in (100, 2000):
        calibration.observe(pieces, round(25 + 1.3 * pieces), "usage")
    assert 25 + 1.3 * calibration.prompt_pieces(50_000) == pytest.approx(50_000, rel=0.01)


def test_typing_has_corrections_and_ends_on_the_prompt():
    text = prose.phrase("key", 400)
    frames = list(typist.keystrokes(text, 0.16, Random(3)))
    assert frames[-1][1] == text
    assert any(not text.startswith(typed) for _, typed in frames)
    assert all(typed == typed.strip() != "" for _, typed in frames)
    assert 0.12 < statistics.median(wait_s for wait_s, _ in frames) < 0.2


@pytest.mark.parametrize(
    ("name", "arguments", "problem"),
    [
        ("set_timer", '{"minutes": 3}', None),
        ("set_timer", '{"minutes": "3"}', "arguments break the schema's 'type' rule"),
        ("set_timer", "", "arguments break the schema's 'required' rule"),
        ("set_timer", '{"minu', "arguments are not JSON"),
        ("other", "{}", "not an offered tool"),
    ],
)
def test_tool_calls_are_checked(name, arguments, problem):
    assert call_problem(offered_schemas([tool.offer() for tool in tools.SHORT_TOOLS]), name, arguments) == problem


def test_nan_is_no_number_in_a_tool_call():
    assert call_problem({"t": {}}, "t", '{"amount": NaN}') == "arguments are not JSON"
