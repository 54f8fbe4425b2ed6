import gzip
import io
import json
import math
import statistics

import pytest

from loadgen.traffic.spool import spool
from loadgen.traffic.traces import read_trace
from support.paths import CAPTURES, shared
from telemetry.errors import BadInput
from telemetry.files.times import TimeReader


def spooled(path, from_s=0, to_s=math.inf, copies=1):
    form, rows, *_ = read_trace(path, TimeReader())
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


def test_a_trace_in_seconds_or_without_times_is_told_from_mooncakes_own():
    trace = read_trace(CAPTURES / "files/trace-in-seconds.jsonl", TimeReader())
    times = [row.at_s for _, row in trace.rows]
    assert max(times) - min(times) == pytest.approx(6, abs=0.5)
    assert "read as seconds" in trace.note
    trace = read_trace(CAPTURES / "files/trace-no-time.jsonl", TimeReader())
    assert (len(list(trace.rows)), trace.has_times) == (4, False)
