import json

import pytest

from support.paths import CAPTURES
from support.servers import HELLO, event
from telemetry.records import Request
from telemetry.wire.apis.chat import ChatReply
from telemetry.wire.http_reply import MAX_REPLY_BYTES
from telemetry.wire.sse import MAX_EVENT_BYTES

# File: outcome, output tokens, whether those are estimated
EXPECTED = {
    "llamacpp-error-context-length.http": ("http_error", None, None),
    "llamacpp-nonstream.json": ("ok", 12, False),
    "llamacpp-stream-cached-prefix.sse": ("ok", 4, False),
    "llamacpp-stream-plain.sse": ("ok", 30, False),
    "llamacpp-stream-usage.sse": ("ok", 16, False),
    "llamacpp-stream-with-headers.http": ("ok", 3, False),
    "vllm-error-context-length.http": ("http_error", None, None),
    "vllm-error-engine-dead-500.json": ("http_error", None, None),
    "vllm-error-max-tokens.http": ("http_error", None, None),
    "vllm-error-stream-options.http": ("http_error", None, None),
    "vllm-error-unknown-model.http": ("http_error", None, None),
    "vllm-error-validation.http": ("http_error", None, None),
    "vllm-nonstream.json": ("ok", 8, False),
    "vllm-stream-cached-prefix.sse": ("ok", 4, False),
    "vllm-stream-cut-sigkill.sse": ("truncated", 1, True),
    "vllm-stream-engine-died.sse": ("stream_error", 3, True),
    "vllm-stream-ignore-eos.sse": ("ok", 24, False),
    "vllm-stream-plain.sse": ("ok", 6, True),
    "vllm-stream-reasoning.sse": ("ok", 6, False),
    "vllm-stream-silent-failure.sse": ("empty", 0, False),
    "vllm-stream-spec-continuous-usage.sse": ("ok", 16, False),
    "vllm-stream-stalled-sigterm.sse": ("timeout", 6, True),
    "vllm-stream-tool-named.sse": ("ok", 53, False),
    "vllm-stream-tool-parallel.sse": ("ok", 90, False),
    "vllm-stream-tool-required.sse": ("ok", 53, False),
    "vllm-stream-tool-truncated.sse": ("ok", 24, False),
    "vllm-stream-usage.sse": ("ok", 16, False),
    "vllm-stream-with-headers.http": ("ok", 3, False),
}


def read(pieces, status=200, ending="clean"):
    reply = ChatReply(Request("r", 0, "chat", "cancelled", http_status=status), 0, keep_text=True)
    for at_s, piece in enumerate(pieces, 1):
        reply.feed(piece, at_s)
    if ending == "silence":
        reply.give_up(1e6, "silent")
    else:
        reply.end(len(pieces), "broken" if ending == "broken" else None)
    return reply


def capture(name):
    body, status = (CAPTURES / "openai" / name).read_bytes(), 500 if "500" in name else 200
    if name.endswith(".http"):
        status, body = int(body.split()[1]), body[body.index(b"data:" if "stream-with" in name else b"{") :]
    return body, status, "broken" if "sigkill" in name else "silence" if "stalled" in name else "clean"


def test_every_reply_capture_is_listed():
    replies = {path.name for word in ("stream", "error") for path in (CAPTURES / "openai").glob(f"*{word}*")}
    assert replies == EXPECTED.keys()


@pytest.mark.parametrize("name", EXPECTED)
def test_a_capture_reads_the_same_wherever_it_is_split(name):
    body, status, ending = capture(name)
    splits = [[body[:cut], body[cut:]] for cut in range(len(body))]
    for pieces in (*splits, [bytes([byte]) for byte in body], [part + b"\n\n" for part in body.split(b"\n\n")]):
        record = read(pieces, status, ending).record
        assert (record.outcome, record.output_tokens, record.tokens_estimated) == EXPECTED[name]


def test_timing_starts_at_output_and_counts_tokens_not_chunks():
    def counted(text, total, finish=None):
        return event({"content": text}, finish, usage={"completion_tokens": total})

    role = event({"role": "assistant", "content": ""})
    record = read([role, counted("a b", 2), b": keep-alive\n\n", counted("c", 3), counted("d e f", 6, "stop")]).record
    assert (record.ttft_ms, record.latency_ms, record.max_gap_ms, record.tpot_ms) == (2000, 5000, 2000, 750)


def test_one_chunk_has_no_time_per_token():
    assert read([event({"content": "a"}, "stop", usage={"completion_tokens": 9})]).record.tpot_ms is None


def test_parallel_calls_are_assembled():
    body = capture("vllm-stream-tool-parallel.sse")[0]
    calls = list(read([part + b"\n\n" for part in body.split(b"\n\n")]).calls.values())
    assert [call.name for call in calls] == ["get_weather"] * 2
    assert all("city" in json.loads(call.arguments) and call.complete_s > call.visible_s for call in calls)


@pytest.mark.parametrize(
    ("body", "ending", "outcome"),
    [
        (HELLO, "clean", "ok"),
        (HELLO, "broken", "truncated"),
        (HELLO + b"data: [DONE]\n\n", "silence", "ok"),
        (HELLO.replace(b"Hello", b"\\ud83d \xff"), "clean", "ok"),
        (HELLO + b"event: error\ndata: overloaded\n\n", "clean", "stream_error"),
        (HELLO + b'data: {"object": "error", "message": "old style"}\n\n', "clean", "stream_error"),
        (HELLO + b"data: {not json\n\n", "clean", "stream_error"),
        (event({"content": "a"}, "abort"), "clean", "stream_error"),
        (event({"content": "a"}) + b"data: [DONE]\n\n", "clean", "truncated"),
        (b"<html>hello</html>", "clean", "empty"),
        (b"data: " + b"[" * 100_000 + b"\n\n", "clean", "stream_error"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_outcomes(body, ending, outcome):
    assert read([body], ending=ending).record.outcome == outcome


def test_limits_on_an_event_and_a_reply():
    assert "event is over" in read([b"data: " + b"x" * (MAX_EVENT_BYTES + 1)]).overflow
    comment = b":" + b"x" * (1 << 20) + b"\n"
    assert "reply is over" in read([HELLO] + [comment] * (MAX_REPLY_BYTES >> 20)).overflow
