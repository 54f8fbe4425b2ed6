"""Ollama's replies, and what other servers add to theirs."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadgen.target import Target
from support.rows import plant, request
from support.servers import event
from telemetry.figures.cache_misses import cache_misses
from telemetry.figures.scope import Scope
from telemetry.records import Outcome, Request
from telemetry.wire.api import Prompt
from telemetry.wire.apis import api_named

ENDING = {"done": True, "done_reason": "length", "prompt_eval_count": 11, "eval_count": 3}
ENDING |= {"load_duration": 1_154_000_000, "prompt_eval_duration": 106_000_000, "eval_duration": 56_000_000}


def read(api, pieces, status=200, broken=None):
    """The pieces come 10 ms apart."""
    record = Request("r", 0, "chat", Outcome.CANCELLED, http_status=status)
    reply = api_named(api).reply(record, 0.0, True)
    for n, piece in enumerate(pieces, 1):
        reply.feed(piece, n / 100)
    reply.end(len(pieces) / 100, broken)
    return reply


def line(content="", **fields):
    return json.dumps({"message": {"content": content}, "done": False} | fields).encode() + b"\n"


STREAM = [line("One"), line(" two"), line(" thrée"), line(**ENDING)]


def test_ollamas_stream_has_its_own_times():
    r = read("ollama-chat", STREAM).record
    assert (r.outcome, r.streamed, r.ttft_ms, r.tpot_ms, r.finish_reason) == ("ok", True, 10, 10, "length")
    assert (r.prompt_tokens, r.output_tokens, r.load_ms, r.prefill_ms, r.decode_ms) == (11, 3, 1154, 106, 56)


@given(st.integers(1, 80))
def test_it_reads_alike_wherever_it_is_split(size):
    body = b"".join(STREAM)
    reply = read("ollama-chat", [body[at : at + size] for at in range(0, len(body), size)])
    assert (reply.record.outcome, "".join(reply.text)) == ("ok", "One two thrée")


@pytest.mark.parametrize(
    ("pieces", "status", "outcome", "error"),
    [
        ([json.dumps({"response": "Hi", **ENDING}, indent=1).encode()], 200, "ok", None),
        ([b'{"response": "", "done": true, "done_reason": "load"}'], 200, "ok", None),
        (STREAM[:2], 200, "truncated", "the stream ended without a finish reason"),
        ([STREAM[0], b'{"error": "the runner died"}\n'], 200, "stream_error", "the runner died"),
        ([b'{"error": "no such model"}'], 404, "http_error", "no such model"),
        ([line(**ENDING)], 200, "empty", "the reply held no output"),
    ],
)
def test_how_ollamas_replies_end(pieces, status, outcome, error):
    record = read("ollama-generate", pieces, status).record
    assert (record.outcome, record.error) == (outcome, error)


def test_a_tool_call_comes_whole_and_goes_back_as_an_object():
    call = {"function": {"name": "find", "arguments": {"q": 1}}}
    reply = read("ollama-chat", [line(message={"tool_calls": [call]}), line(**ENDING | {"done_reason": "stop"})])
    assert (reply.record.finish_reason, reply.calls[0].arguments) == ("tool_calls", '{"q": 1}')
    turn = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "find", "arguments": '{"q": 1}'}}]}
    assert api_named("ollama-chat").body(Prompt(model="m", messages=[turn]))["messages"][0]["tool_calls"] == [call]


def test_options_join_the_limit_and_a_url_may_end_in_ollamas_path():
    api, prompt = api_named("ollama-chat"), Prompt(model="m", messages=[], max_tokens=9)
    body = api.body(prompt, {"temperature": 0}, {"options": {"num_ctx": 8192}})
    assert (body["options"], api.limits_in(body)) == ({"num_predict": 9, "temperature": 0, "num_ctx": 8192}, [9])
    target = Target(url="http://box:11434/ollama/api/chat", timeout_s=1)
    assert (target.api, target.path(api.path), target.path("/v1/models")) == (
        api,
        "/ollama/api/chat",
        "/ollama/v1/models",
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"timings": {"predicted_ms": 7.5, "draft_n": 10, "draft_n_accepted": 6}},
        {
            "metrics": {
                "generation_time_ms": 7.5,
                "speculative_decoding": {"num_draft_tokens": 10, "num_accepted_draft_tokens": 6},
            }
        },
    ],
    ids=["llama.cpp", "vLLM"],
)
def test_drafts_are_kept(fields):
    record = read("chat", [event({"content": "Hi"}, "stop", **fields)]).record
    assert (record.decode_ms, record.draft_tokens, record.accepted_tokens) == (7.5, 10, 6)


def test_reasoning_details_are_output():
    thought = event({"reasoning_details": [{"type": "reasoning.text", "text": " hm"}]})
    record = read("chat", [thought] * 9 + [event({"content": " Hi"}, "stop")]).record
    assert (record.ttft_ms, record.tpot_ms) == (10, 10)


@pytest.mark.parametrize(("summary_chunks", "tpot_ms"), [(20, 10), (0, 10)])
def test_reasoning_that_is_sent_as_its_summary_is_not_subtracted(summary_chunks, tpot_ms):
    usage = {"output_tokens": 100, "output_tokens_details": {"reasoning_tokens": 20}}
    events = [{"type": "response.reasoning_summary_text.delta", "delta": " abc"}] * summary_chunks
    events += [{"type": "response.output_text.delta", "delta": " abc"}] * 80
    events += [{"type": "response.completed", "response": {"usage": usage}}]
    record = read("responses", [b"data: %b\n\n" % json.dumps(one).encode() for one in events]).record
    assert record.tpot_ms == pytest.approx(tpot_ms, rel=0.02)


@pytest.mark.parametrize(("read_tokens", "misses"), [(lambda turn: 1000, 0), (lambda turn: 1000 * turn, 1)])
def test_a_count_that_is_always_zero_needs_the_timing_to_agree(db, read_tokens, misses):
    rows = [
        request(turn, session_id="s", prompt_tokens=1000 * turn, cached_tokens=0, ttft_ms=read_tokens(turn) / 4)
        for turn in range(1, 9)
    ]
    plant(db, requests=rows)
    assert len(cache_misses(db, Scope(("run",)))) == misses
