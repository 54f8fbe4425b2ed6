"""Messages, Responses, plain completions and embeddings, on llama.cpp's captures and on what vLLM's source says."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.paths import CAPTURES
from support.servers import events_of
from telemetry.records import Request
from telemetry.wire.api import Prompt
from telemetry.wire.apis import APIS, api_named

# File: prompt tokens, cached, output, finish reason
EXPECTED = {
    "completions-stream.sse": (3, 0, 4, "length"),
    "completions-whole.json": (3, 2, 4, "length"),
    "embeddings.json": (4, None, 0, "stop"),
    "messages-reasoning.sse": (17, 1, 4, "length"),
    "messages-stream.sse": (36, 0, 4, "length"),
    "messages-tool.json": (229, 228, 33, "tool_calls"),
    "messages-tool.sse": (229, 0, 33, "tool_calls"),
    "messages-whole.json": (36, 35, 4, "length"),
    "responses-reasoning.sse": (17, 16, 4, "length"),
    "responses-stream.sse": (36, 35, 4, "length"),
    "responses-tool.json": (229, 228, 33, "tool_calls"),
    "responses-tool.sse": (229, 204, 33, "tool_calls"),
    "responses-whole.json": (36, 35, 4, "length"),
}


def read(api, pieces, asked=None):
    reply = api_named(api).reply(Request("r", 0, api, "cancelled", http_status=200, asked_output_tokens=asked), 0, True)
    for at_s, piece in enumerate(pieces, 1):
        reply.feed(piece, at_s)
    reply.end(len(pieces))
    return reply


def sse(*events):
    return [b"data: %s\n\n" % json.dumps(event).encode() for event in events]


@pytest.mark.parametrize("name", sorted(path.name for path in (CAPTURES / "apis").iterdir()))
def test_a_capture_reads_the_same_wherever_it_is_split(name):
    body, api = (CAPTURES / "apis" / name).read_bytes(), name.replace(".", "-").split("-")[0]
    for pieces in [[body[:cut], body[cut:]] for cut in range(0, len(body), 7)]:
        reply = read(api, pieces, asked=80 if "tool" in name else 4)
        record = reply.record
        assert (record.prompt_tokens, record.cached_tokens, record.output_tokens, record.finish_reason) == EXPECTED[
            name
        ]
        assert (record.outcome, record.tokens_estimated, record.streamed) == ("ok", False, name.endswith(".sse"))
        assert (record.ttft_ms is not None) == record.streamed
        calls = [(call.name, json.loads(call.arguments)) for call in reply.calls.values()]
        assert calls == [("get_weather", {"city": "Bergen"})] * ("tool" in name)
        assert bool(reply.text) == ("stream" in name or "whole" in name)


@pytest.mark.parametrize(("api", "first_event"), [("messages", 3), ("responses", 5)])
def test_opening_events_are_not_the_first_token(api, first_event):
    record = read(api, events_of((CAPTURES / "apis" / f"{api}-stream.sse").read_bytes())).record
    assert (record.ttft_ms, record.tpot_ms) == (first_event * 1000, 1000)


TEXT = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hi"}}
DELTA = {"type": "response.output_text.delta", "delta": "Hi"}


def ending(kind, **response):
    return {"type": f"response.{kind}", "response": response}


@pytest.mark.parametrize(
    ("api", "events", "outcome", "said"),
    [
        ("messages", [TEXT, {"type": "error", "error": {"message": "died"}}], "stream_error", "died"),
        ("messages", [TEXT, {"code": 500, "message": "died", "type": "server_error"}], "stream_error", "died"),
        ("messages", [TEXT, {"type": "ping"}], "truncated", None),
        ("messages", [{"type": "message_delta", "delta": {"stop_reason": "end_turn"}}], "empty", None),
        ("responses", [DELTA, {"error": {"message": "died"}}], "stream_error", "died"),
        ("responses", [DELTA, {"type": "error", "message": "died"}], "stream_error", "died"),
        ("responses", [DELTA, ending("failed", error={"message": "died"})], "stream_error", "died"),
        ("responses", [DELTA, ending("completed", status="failed")], "stream_error", None),
        ("responses", [DELTA], "truncated", None),
        ("responses", [ending("created", status="in_progress"), ending("completed", output=[])], "empty", None),
        ("responses", [DELTA, ending("completed", status="incomplete")], "ok", "length"),
        ("responses", [DELTA, ending("incomplete")], "ok", "length"),
    ],
)
def test_endings(api, events, outcome, said):
    record = read(api, sse(*events)).record
    assert record.outcome == outcome
    assert said in (None, record.error, record.finish_reason)


@pytest.mark.parametrize("body", [b'{"data": []}', b'{"data": [{"embedding": []}]}', b'{"data": [{}]}'])
def test_no_vector_is_no_answer(body):
    assert read("embeddings", [body]).record.outcome == "empty"


def test_a_large_batch_of_embeddings_is_read():
    body = json.dumps({"data": [{"embedding": [0.123456789] * 4096}] * 200}).encode()
    assert read("embeddings", [body[n : n + 2**20] for n in range(0, len(body), 2**20)]).record.outcome == "ok"


def test_the_prompt_is_its_three_counts_and_a_later_one_replaces_them():
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 100, "output_tokens": 1}}}
    counts = {"input_tokens": 4, "cache_read_input_tokens": 80, "cache_creation_input_tokens": 16, "output_tokens": 1}
    end = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": counts}
    record = read("messages", sse(start, TEXT, end)).record
    assert (record.prompt_tokens, record.cached_tokens, record.output_tokens) == (100, 80, 1)


def test_parallel_results_go_in_one_turn_of_messages():
    calls = [{"id": name, "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}} for name in "ab"]
    history = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": name, "content": "done"} for name in "ab"),
    ]
    body = api_named("messages").encode(Prompt(model="m", messages=history))
    assert (body["system"], body["max_tokens"]) == ("Be brief.", 1024)
    shapes = [(turn["role"], [block["type"] for block in turn["content"]]) for turn in body["messages"]]
    assert shapes == [("user", ["text"]), ("assistant", ["tool_use"] * 2), ("user", ["tool_result"] * 2)]


NAMES = (
    "type delta item response usage content output error message index text status data id name arguments choices "
    "content_block input_tokens output_tokens stop_reason embedding"
)
KEYS = st.sampled_from(NAMES.split())
WORDS = st.sampled_from(["response.completed", "content_block_delta", "function_call", "tool_use", "error", "x", ""])
JSON = st.recursive(
    st.none() | st.integers(-1, 9) | WORDS, lambda v: st.lists(v, max_size=2) | st.dictionaries(KEYS, v)
)


@pytest.mark.e2e
@given(st.sampled_from(APIS), st.lists(st.dictionaries(KEYS, JSON), min_size=1, max_size=4))
def test_any_events_end_in_an_outcome(api, events):
    record = read(api.name, sse(*events)).record
    assert record.outcome != "cancelled"
    assert record.outcome != "ok" or record.finish_reason
