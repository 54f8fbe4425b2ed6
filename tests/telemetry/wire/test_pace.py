"""Odd streams, one event every 20 ms: each figure is right, or it is unknown."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.servers import canned, event, events_of
from telemetry.records import Request
from telemetry.wire.apis.chat import ChatReply

END = event({}, "length")


def read(events, times_s=None):
    reply = ChatReply(Request("r", 0, "chat", "cancelled", http_status=200), 0, keep_text=True)
    times_s = times_s or [0.02 * n for n in range(1, len(events) + 1)]
    for piece, at_s in zip(events, times_s, strict=True):
        reply.feed(piece, at_s)
    reply.end(times_s[-1])
    return reply


def usage(tokens, **more):
    return event(usage={"prompt_tokens": 9, "completion_tokens": tokens, **more})


@pytest.mark.parametrize(
    ("name", "tokens", "ttft_ms", "tpot_ms"),
    [
        ("content-list", 20, 40, 20),
        ("empty-tokens-final", 20, 40, 20),
        ("empty-tokens-running", 20, 40, 20),
        ("four-per-chunk-ceiling", 400, 40, 5),
        ("held-tool-call", 40, 800, None),
        ("loading-banner", 20, 840, 20),
        ("stops-early", 4, 40, 20),
        ("usage-all-zero", 20, 40, 20),
        ("usage-reasoning-apart", 20, 40, 20),
    ],
)
def test_each_case(name, tokens, ttft_ms, tpot_ms):
    record = read(events_of(canned(name)[1])).record
    assert (record.outcome, record.output_tokens, record.ttft_ms) == ("ok", tokens, pytest.approx(ttft_ms))
    assert record.tpot_ms == (tpot_ms and pytest.approx(tpot_ms, rel=0.01))
    assert (record.prompt_tokens, record.tokens_estimated) == ((None, True) if "zero" in name else (200, False))


def test_only_the_answer_of_a_list_of_parts_is_kept():
    assert len(read(events_of(canned("content-list")[1])).text) == 10


def test_a_new_id_begins_a_call_whatever_its_index():
    calls = read(events_of(canned("tools-same-index")[1])).calls.values()
    assert [(call.id, call.arguments) for call in calls] == [
        ("call_a", '{"number": 5521}'),
        ("call_b", '{"number": 5522}'),
    ]


def words(count, text=" word"):
    return [event({"content": text})] * count


def steps(count, from_s):
    return [from_s + 0.02 * n for n in range(count)]


@pytest.mark.parametrize(
    ("events", "times_s", "tpot_ms"),
    [
        ([*words(20), END, usage(20)], [0.5] * 22, None),
        ([*words(200), END, usage(200)], [4 + n * 2e-5 for n in range(202)], None),
        ([*words(20), END, usage(20)], [0.2] * 10 + [0.4] * 12, 20),
        ([*words(2, " word" * 50), END, usage(100)], steps(4, 2), None),
        ([*words(20), END, usage(120)], steps(22, 2), None),
        ([*words(20), END, usage(120, completion_tokens_details={"reasoning_tokens": 100})], steps(22, 2), 20),
        ([*words(10, " word word word"), END, usage(40)], [*steps(10, 0.1), 0.9, 0.9], None),
        ([*words(20, "\u6f6e\u6c50\u8868"), END, usage(40)], steps(22, 0.1), 10),
    ],
    ids=["one lump", "a flushed buffer", "two lumps", "two large chunks", "hidden reasoning", "counted reasoning",
         "a hidden end", "wide characters"],
)  # fmt: skip
def test_hidden_and_held_tokens_never_look_fast(events, times_s, tpot_ms):
    assert read(events, times_s).record.tpot_ms == (tpot_ms and pytest.approx(tpot_ms, rel=0.02))


@given(st.lists(st.integers(1, 5), min_size=8, max_size=60), st.booleans())
def test_a_steady_stream_is_timed_however_its_tokens_are_grouped(sizes, has_running_count):
    totals = [sum(sizes[: n + 1]) for n in range(len(sizes))]
    counts = [{"usage": {"completion_tokens": total}} if has_running_count else {} for total in totals]
    events = [event({"content": " word" * size}, **count) for size, count in zip(sizes, counts, strict=True)]
    times_s = [0.01 * total for total in totals]
    record = read([*events, END, usage(totals[-1])], [*times_s, times_s[-1], times_s[-1]]).record
    assert record.tpot_ms == pytest.approx(10, rel=0.001 if has_running_count or totals[-1] > len(sizes) + 1 else 0.15)
