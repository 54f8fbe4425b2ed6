"""The pure parts of the load: arrivals, prompts, typing, scenarios and traces."""

import gzip
import io
import itertools
import json
import math
import statistics
from os.path import commonpath
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadgen.clock import Skew
from loadgen.scenario import load_scenario
from loadgen.traffic import prose, tools, typist
from loadgen.traffic.arrivals import Stage, arrival_times, deal
from loadgen.traffic.calibration import Calibration
from loadgen.traffic.spool import spool
from loadgen.traffic.traces import read_trace
from support.paths import shared
from telemetry.errors import BadInput
from telemetry.files.times import TimeReader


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
    assert len(short.replace(".", " .").replace(",", " ,").split()) == pieces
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
    assert tools.call_problem(tools.SHORT_TOOLS, name, arguments) == problem


def test_nan_is_no_number_in_a_tool_call():
    assert tools.call_problem([tools.Tool(name="t")], "t", '{"amount": NaN}') == "arguments are not JSON"


def test_the_clock_estimate_holds_still_during_a_run_unless_proved_wrong():
    skew = Skew()
    skew.observe(0, 5.04, 0.05, running=False)
    skew.observe(1, 6.001, 1.002, running=False)
    skew.observe(2, 7.0001, 2.0002, running=True)
    skew.observe(3, 8.9, 4, running=True)
    assert skew.seconds == pytest.approx(5, abs=1e-9)
    skew.observe(4, 9.1, 4.001, running=True)
    assert skew.seconds == pytest.approx(5.099)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '[[mix]]\nkind = "chat"\n[[mix]]\nkind = "chat"\nthink = 3',
            "line 5, mix[1]: there is no key 'think'. Did you mean 'think_s'?",
        ),
        ('[[mix]]\nkind = "chats"', "Did you mean 'chat'?"),
        ('[[mix]]\nkind = "chat"\nturns = {median = 3}', "line 3, mix[0].turns: give both median and p95"),
        ('[[mix]]\nkind = "chat"\nprompt_file = "no.txt"', "no file"),
        ('[[mix]]\nkind = "agent"\n[[mix.tasks]]\nprompt = "x"\nexpect = "set_time"', "Did you mean 'set_timer'?"),
        ("[[mix]\n", "line 1"),
    ],
)
def test_scenario_errors(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text, encoding="utf-8-sig")
    with pytest.raises(BadInput) as error:
        load_scenario(str(tmp_path / "s.toml"))
    assert message in str(error.value)


def spooled(path, from_s=0, to_s=math.inf, copies=1):
    form, rows = read_trace(path, TimeReader())
    result = spool(rows, file := io.BytesIO(), "trace", from_s, to_s, copies)
    return form, result, [json.loads(line) for line in file.getvalue().splitlines()]


@pytest.mark.parametrize(
    ("name", "form", "rows", "span_s", "mean_input"),
    [
        ("mooncake_conversation_head.jsonl", "Mooncake", 300, 102.0, 14_233.2),
        ("mooncake_toolagent_head.jsonl", "Mooncake", 181, 33.0, 9535.4),
        ("azure_2023_conv_head.csv", "Azure", 300, 84.029, 900.0),
        ("sharegpt_format_fastchat_head.json", "ShareGPT", 100, 0, 0),
    ],
)
def test_public_traces(name, form, rows, span_s, mean_input):
    found, result, lines = spooled(shared(f"samples/traces/{name}"))
    assert (found, result.rows) == (form, rows)
    assert (result.last_s, statistics.mean(line[1] for line in lines)) == pytest.approx((span_s, mean_input), abs=0.06)


def test_bailian_is_in_seconds_with_small_blocks(tmp_path):
    rows = [
        {"chat_id": 1, "timestamp": t, "input_length": 20, "output_length": 2, "hash_ids": [1, 2]} for t in (3, 1.5)
    ]
    (tmp_path / "t.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    form, _, lines = spooled(tmp_path / "t.gz")
    assert (form, [line[0] for line in lines], lines[0][4]) == ("Bailian", [0, 1.5], 16)


def test_burstgpt_from_a_spreadsheet_with_a_range_and_copies(tmp_path):
    text = (
        "My trace\r\n\r\nTIMESTAMP;Model;Request tokens;Response "
        "tokens\r\n5;a;1;1\r\n;;;\r\n7,5;a;1.200;9\r\n8;a;3;0\r\n99;a;4;4"
    )
    (tmp_path / "t.csv").write_text(text, encoding="utf-16")
    form, result, lines = spooled(tmp_path / "t.csv", 1, 10, copies=3)
    assert (form, result.without_output, [line[1:3] for line in lines]) == ("BurstGPT", 1, [[1200, 9]] * 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n01/02/2024 10:00,1,1", "line 2.*--date-order"),
        ('{"timestamp": 0, "input_length": 1, "output_length": 1}\n{"timestamp": 1}', "line 2.*input_length"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ('[{"conversations": [{"from": "human", "value": "a"}]}, {"conv', "item 2"),
        ("a,b\n1,2", "not a trace"),
        ("Timestamp;Request tokens;Response tokens\n1.185;1;1", "line 2.*fraction or thousands"),
    ],
)
def test_bad_traces(tmp_path, text, message):
    (tmp_path / "t").write_text(text)
    with pytest.raises(BadInput, match=message):
        spooled(tmp_path / "t")
