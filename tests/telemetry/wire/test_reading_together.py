"""Events that are read together must come to the same reply as when each is read alone."""

import itertools

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from support.rows import request
from support.servers import event
from telemetry.wire.apis.chat import ChatReply

WORD = event({"content": " word"}, id="1")
TEXTS = [WORD, event({"content": "data: 字\n\n"}), b'data: {"choices": [{"text": "plain"}]}\n\n']
CALL = event({"tool_calls": [{"index": 0, "id": "c", "function": {"name": "f", "arguments": "{"}}]})
ARGUMENTS = event({"tool_calls": [{"index": 0, "function": {"arguments": "ab"}}]})
ODD = [
    event({"tool_calls": [{"index": 1, "function": {"arguments": "other"}}]}),
    event({"tool_calls": [{"function": {"arguments": "no index"}}]}),
    event({"tool_calls": [{"index": 0, "function": {"arguments": ""}}]}),
    event({"tool_calls": [{"index": 0, "id": "d", "function": {"name": "g", "arguments": "["}}]}),
    event({"content": "x", "tool_calls": [{"index": 0, "function": {"arguments": "both"}}]}),
    event({"reasoning": "hm"}),
    event({"content": "a", "reasoning_content": "b"}),
    event({"content": ""}),
    event({"content": "x"}, "stop"),
    event({"content": "x"}, error={"message": "boom"}),
    event({"content": "x"}, timings={"predicted_n": 50}),
    CALL,
    event({"content": "x", "refusal": "no"}),
    event(usage={"completion_tokens": 40}),
    WORD + WORD,
    WORD[:20],
    WORD.replace(b"\n", b"\r\n"),
    WORD.replace(b"word", b"\xe5"),
    WORD[:-2] + b"," + WORD[6:],
    b": ping\n\n",
    b"event: error\n" + WORD,
    b"data: [DONE]\n\n",
]
PIECES = st.one_of(
    st.just([CALL]),
    st.lists(st.sampled_from([ARGUMENTS] * 60 + ODD), min_size=1, max_size=8),
    st.lists(st.sampled_from(TEXTS * 20 + ODD), min_size=1, max_size=8),
    st.builds(lambda piece, count: [piece] * count, st.sampled_from(TEXTS + ODD), st.integers(1, 6)),
)


def begun():
    reply = ChatReply(request(0, None, "cancelled", http_status=200), 0, keep_text=True)
    reply.record.request_id = "same"
    reply.feed(WORD, 1)
    return reply


def ended(reply):
    reply.feed(event({}, "stop"), 9)
    reply.end(9)
    calls = {key: (c.id, c.name, c.arguments, c.visible_s, c.complete_s) for key, c in reply.calls.items()}
    return msgspec.structs.asdict(reply.record), "".join(reply.text), reply.shows_reasoning, calls, reply.second_s


@given(st.lists(PIECES, max_size=4), st.randoms(use_true_random=False), st.booleans())
def test_any_events_read_together(reads, random, is_last):
    alone, together, clock = (
        begun(),
        begun(),
        itertools.accumulate(iter(lambda: random.uniform(0.002, 0.1), 0), initial=1.01),
    )
    for pieces in reads:
        times_s = list(itertools.islice(clock, len(pieces)))
        for piece, at_s in zip(pieces, times_s, strict=True):
            alone.feed(piece, at_s)
        together.feed_all(pieces, times_s, is_last)
    assert ended(together) == ended(alone)


def test_plain_text_and_a_running_count_take_one_decoding(monkeypatch):
    reply = begun()
    monkeypatch.setattr(ChatReply, "take_event", None)
    counted = [event({"content": "ab"}, usage={"completion_tokens": tokens}) for tokens in (3, 5, 8)]
    reply.feed_all(counted, [1.25, 2, 2.25])
    assert (reply.chunks, reply.tokens, reply.is_counted, reply.max_gap_s, reply.last_s) == (4, 8, True, 0.75, 2.25)


def test_a_calls_arguments_take_one_decoding(monkeypatch):
    reply = begun()
    reply.feed(CALL, 1.1)
    monkeypatch.setattr(ChatReply, "take_event", None)
    reply.feed_all([ARGUMENTS] * 3, [1.25, 2, 2.25])
    (call,) = reply.calls.values()
    assert (call.arguments, call.visible_s, call.complete_s, reply.chunks) == ("{ababab", 1.1, 2.25, 5)


def test_a_piece_that_came_in_two_packets_makes_no_gap():
    reply = begun()
    reply.feed_all([WORD] * 3, [1.25, 1.256, 1.5, 1.75])
    assert (round(reply.max_gap_s, 3), reply.last_s) == (0.256, 1.75)
