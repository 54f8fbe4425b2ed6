"""What is, and is not, a flaw in a reply."""

import array
import base64
import json
import math
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadgen.traffic.prose import prose
from support.servers import event
from telemetry.records import CUT_BY_LIMIT, Outcome, Request
from telemetry.wire.apis import api_named
from telemetry.wire.flaws import ReplyChecker, check_completion, flaw_of
from telemetry.wire.flaws.exchange import Exchange
from telemetry.wire.tool_calls import UNUSABLE_SCHEMA, audited_calls

SOUND = prose("sound", 60)
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
SALAD = "".join(Random(0).choices(["的", " при", "ال", "한국", "_id", " the", "ความ", "ость"], k=60))


def flaw(text, prompt="", **fields):
    record = Request("r", 0, "chat", Outcome.OK, **{"output_tokens": max(1, len(text) // 3)} | fields)
    return flaw_of(Exchange(record=record, content=text, prompt_parts=[prompt], request_bytes=len(prompt.encode())))


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("!" * 64, "repetition"),
        (" the" * 30 + ".", "repetition"),
        ("\n" * 100, "repetition"),
        (SOUND + "G" * 60, "repetition"),
        (SOUND + " I am sorry, I can help with that." * 8 + " I am so", "repetition"),
        (SOUND + "这是一个很好的问题。" * 30, "repetition"),
        (SOUND + "0, " * 2000, "repetition"),
        (SALAD, "garbled"),
        (SOUND + SALAD, "garbled"),
        ("ab\ufffd\ufffd c\ufffd" * 5, "garbled"),
        (CALL, "leaked_markup"),
        (f"Let me look.{CALL}", "leaked_markup"),
        ("Hello!<|im_end|>", "leaked_markup"),
        ("Done. <|eot_id|> Next", "leaked_markup"),
        ("[TOOL_CALLS]get_weather{}", "leaked_markup"),
        ("<\uff5ctool\u2581calls\u2581begin\uff5c>", "leaked_markup"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_flaw_is_found(text, found):
    assert flaw(text) == found


@pytest.mark.parametrize(
    "text",
    [
        SOUND,
        "Title\n" + "=" * 120,
        "zeros = [" + "0, " * 300,
        "| a | b |\n|---|---|\n" + "| - | - |\n" * 40,
        json.dumps([{"id": None, "ok": True}] * 50)[:-9],
        base64.b64encode(b"header" * 20 + bytes(600)).decode(),
        "```\n" + "all work and no play\n" * 30,
        SOUND + " na" * 20,
        "Hello: 你好, Привет, مرحبا, नमस्ते, こんにちは, 안녕, שלום, สวัสดี. " + "Bye: 再见, Пока, وداعا, 안녕히.",
        "你好 Привет مرحبا नमस्ते 안녕 שלום",
        "Pythonの関数はdefで定義します。GPUとCPUの違いはΔtとμsで測ります。",
        "книга 书 вода 水 дом 家 кот 猫 хлеб 面包 чай 茶",
        f"Qwen wraps calls in <tool_call> tags, like so:\n{CALL}",
        f"```\n{CALL}\n```",
        "Use `<|im_end|>` as the stop.",
        "<think>Hm.</think>Yes.",
        "\x1b[31mred\x1b[0m " * 3 + SOUND,
    ],
    ids=lambda text: text[-20:],
)
def test_sound_text_is_no_flaw(text):
    assert flaw(text) is None


def test_a_loop_past_a_forced_end_is_our_doing_but_one_token_from_the_start_is_not():
    loop = SOUND + " And that is the end." * 20
    assert (flaw(loop), flaw(loop, forced_length=True)) == ("repetition", None)
    assert flaw("!" * 64, forced_length=True) == flaw(SOUND + "!" * 64, forced_length=True) == "repetition"


def test_what_the_prompt_asked_for_is_no_flaw():
    assert flaw("hello " * 50, "Say hello 50 times.", finish_reason="stop") is None
    assert flaw("hello " * 500, "Say hello 50 times.", finish_reason="length") == "repetition"
    assert flaw(CALL, "Answer with <tool_call> tags.") is flaw(SALAD, f"Copy this: {SALAD}") is None


def test_a_cut_prompt_is_one_whose_words_outnumber_its_tokens():
    words = prose("long", 10_000)
    assert flaw(SOUND, words, prompt_tokens=4096) == flaw(SOUND, "字" * 20_000, prompt_tokens=2050) == "prompt_cut"
    assert flaw(SOUND, words, prompt_tokens=2050, asked_prompt_tokens=10_000) == "prompt_cut"
    assert flaw(SOUND, words, prompt_tokens=9000) is flaw(SOUND, words, prompt_tokens=12) is None
    assert flaw(SOUND, " " * 90_000, prompt_tokens=900) is flaw(SOUND, f"{words}</think>", prompt_tokens=900) is None


@pytest.mark.e2e
@given(st.text(max_size=60), st.text(max_size=8), st.integers(0, 200), st.text(max_size=6))
def test_any_text_is_judged_without_an_error(opening, unit, repeats, ending):
    assert flaw(opening + unit * repeats + ending) in (None, "repetition", "garbled", "leaked_markup")


def received(api, body, checker=None, **fields):
    reply = api_named(api).reply(Request("r", 0, api, Outcome.CANCELLED, http_status=200, **fields), 0, True)
    reply.feed(body if isinstance(body, bytes) else json.dumps(body).encode(), 1)
    reply.end(2)
    (checker or ReplyChecker()).check(reply, api_named(api), {}, 0)
    return reply


def whole(api, text, model="m"):
    usage = {"completion_tokens": 64, "output_tokens": 64}
    own = {
        "chat": {"choices": [{"message": {"content": text}, "finish_reason": "length"}]},
        "completions": {"choices": [{"text": text, "finish_reason": "length"}]},
        "messages": {"content": [{"type": "text", "text": text}], "stop_reason": "max_tokens"},
        "responses": {"status": "incomplete", "output": [{"type": "message", "content": [{"text": text}]}]},
    }
    return own[api] | {"usage": usage, "model": model}


@pytest.mark.parametrize("api", ["chat", "completions", "messages", "responses"])
def test_every_api_is_checked(api):
    record = received(api, whole(api, "!" * 64, "other"), model="m").record
    assert (record.outcome, record.flaw, record.answered_by, record.reply) == ("flawed", "repetition", "other", None)
    sound = received(api, whole(api, SOUND), model="m").record
    assert (sound.outcome, sound.checked, sound.flaw) == ("ok", True, None)


def test_a_loop_in_reasoning_and_vllms_own_finding_count():
    thinking = event({"reasoning_content": " Wait, let me think again."}) * 30 + event({}, "length")
    assert received("chat", thinking).record.flaw == "repetition"
    assert received("chat", event({"content": "so"}, "repetition")).record.flaw == "repetition"


def test_tokens_that_end_within_a_character_are_not_garbled():
    pieces = (b'data: {"choices": [{"delta": {"content": "%d\xe4\xb8"}}]}\n\n' % n for n in range(20))
    assert received("chat", b"".join(pieces) + event({}, "stop")).record.outcome == "ok"


def test_another_name_is_a_fallback_only_where_the_true_name_has_been_used():
    def flaws(*names):
        checker = ReplyChecker()
        return [received("chat", whole("chat", SOUND, name), checker, model="qwen3").record.flaw for name in names]

    assert flaws("weights.gguf", "weights.gguf") == [None, None]
    assert flaws("qwen3", "ollama/Qwen3:latest", "cloud-mini") == [None, None, "other_model"]


def packed(*numbers):
    return json.dumps(base64.b64encode(array.array("f", numbers)).decode())


@pytest.mark.parametrize(
    ("vector", "found"),
    [
        *(
            (bad, "bad_vector")
            for bad in ("[0.1, null]", "[NaN, 0.2]", "[0, -0.0, 0.0]", packed(1, math.nan), packed(0))
        ),
        *((sound, None) for sound in ("[0, 1e-9]", packed(0, 0.5))),
    ],
)
def test_vectors(vector, found):
    record = received("embeddings", b'{"data": [{"embedding": [1]}, {"embedding": %s}]}' % vector.encode()).record
    assert (record.flaw, record.outcome) == (found, "flawed" if found else "ok")


def test_an_fpga_completion_is_checked():
    record = Request("r", 0, "enter", Outcome.OK, output_tokens=60)
    check_completion(record, "once upon", "e" * 60)
    assert (record.outcome, record.flaw) == ("flawed", "repetition")


def test_a_call_that_cannot_be_judged_is_not_held_against_the_model():
    def audit(arguments, schema, **fields):
        call = {"index": 0, "id": "c", "function": {"name": "f", "arguments": arguments}}
        reply = received("chat", event({"tool_calls": [call]}, "tool_calls"), **fields)
        [found] = audited_calls(reply, [{"name": "f", "input_schema": schema}], 0, False, is_ours=False)
        return found.valid, found.problem

    assert audit('{"a": "x', {}, asked_output_tokens=1) == (None, CUT_BY_LIMIT)
    assert audit('{"a": "x', {}, asked_output_tokens=99) == (False, "arguments are not JSON")
    assert audit("{}", {"type": "dict"}) == (None, UNUSABLE_SCHEMA)
    assert audit(json.dumps({"a": "a" * 60 + "b"}), {"properties": {"a": {"pattern": "^(a+)+$"}}}) == (True, None)
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": {}}
    assert audit("{}", {"$defs": doubling, "$ref": "#/$defs/d0"}) == (None, UNUSABLE_SCHEMA)
    by_reference = {"$defs": {"n": {"type": "integer"}}, "properties": {"a": {"$ref": "#/$defs/n"}}}
    assert [audit(json.dumps({"a": a}), by_reference)[0] for a in (1, "1")] == [True, False]
