"""What the simulated model says: filler text, or tool calls chosen by the words of the task."""

import copy
import json
import re
from dataclasses import dataclass
from random import Random
from typing import Any

from loadgen.probing.questions import CODE
from loadgen.traffic.prose import prose
from telemetry.units import CHARS_PER_TOKEN
from telemetry.wire.api import text_of

_STRAY_TOKENS = ("的", "при", "ال", "한국", "_id", "ment", "ความ", "של", "ation", "文件", "ость", " the")
_EXAMPLES = {"string": "harbour office", "integer": 12, "number": 2.5, "boolean": True, "array": [], "object": {}}
_LEAST_GARBLED_TOKENS = 32
_ANOTHER_ROUND_CHANCE = 0.4  # each round of tool calls is this many times as likely as the one before
_PARALLEL_CALL_CHANCE = 0.2


@dataclass
class Script:
    """A reply, as one piece for each token: text, or a part of a tool call."""

    pieces: list[str | dict[str, Any]]
    finish_reason: str

    def delta(self, start: int, end: int) -> dict[str, Any]:
        pieces = self.pieces[start:end]
        calls = [piece for piece in pieces if isinstance(piece, dict)]
        return {"content": None, "tool_calls": calls} if calls else {"content": "".join(map(str, pieces))}

    def whole(self) -> dict[str, Any]:
        message = {"role": "assistant", **self.delta(0, len(self.pieces))}
        if parts := message.get("tool_calls"):
            message["tool_calls"] = calls = [copy.deepcopy(part) for part in parts if "id" in part]
            for call in calls:
                own = (part["function"].get("arguments", "") for part in parts if part["index"] == call["index"])
                call["function"]["arguments"] = "".join(own)
        return message


def render(messages: list[dict[str, Any]], tools: list[Any] | None) -> str:
    """The chat template."""
    turns = (f"<|{m['role']}|>{text_of(m)}{m.get('tool_calls') or ''}<|end|>" for m in messages)
    return f"{json.dumps(tools) if tools else ''}{''.join(turns)}<|assistant|>"


def write_script(body: dict[str, Any], limit: int, tool_accuracy: float, random: Random) -> Script:
    messages = body["messages"]
    rounds = sum(bool(message.get("tool_calls")) for message in messages)
    may_call = body.get("tools") and body.get("tool_choice") != "none" and tool_accuracy
    if may_call and random.random() < _ANOTHER_ROUND_CHANCE**rounds:
        task = next((text_of(m) for m in reversed(messages) if m["role"] == "user"), "")
        functions = [tool["function"] for tool in body["tools"]]
        pieces: list[str | dict[str, Any]] = []
        for index in range(2 if random.random() < _PARALLEL_CALL_CHANCE else 1):
            pieces += _call(index, functions, task.rpartition("\n")[2], random.random() < tool_accuracy, random)
        return Script(pieces[:limit], "tool_calls")
    if answer := _copied_answer(messages):
        return Script(_in_tokens(answer)[:limit], "stop")
    length = limit if body.get("ignore_eos") else min(limit, max(1, round(limit * random.uniform(0.6, 1.3))))
    filler = prose(str(random.random()), 2 * length)  # more than enough, since a piece may be shorter than a token
    return Script(_in_tokens(filler)[:length], "length" if length == limit else "stop")


def _copied_answer(messages: list[dict[str, Any]]) -> str:
    """It can copy codes, which is all that `tidegauge check` asks."""
    asked = text_of(messages[-1]) if messages else ""
    if cue := re.search(r"starts with (\w+)\?\Z", asked):
        return next((code for message in messages for code in CODE.findall(text_of(message)) if cue[1] in code), "")
    return " ".join(CODE.findall(asked)) if "Repeat these" in asked else ""


def garbled(script: Script, random: Random) -> Script:
    """As from a broken engine: token 0 for ever, or tokens at random."""
    tokens = ("!",) if random.random() < 0.5 else _STRAY_TOKENS
    return Script(list(random.choices(tokens, k=max(len(script.pieces), _LEAST_GARBLED_TOKENS))), "length")


def _in_tokens(text: str) -> list[str | dict[str, Any]]:
    return [text[start : start + CHARS_PER_TOKEN] for start in range(0, len(text), CHARS_PER_TOKEN)]


def _call(index: int, functions: list[Any], task: str, careful: bool, random: Random) -> list[dict[str, Any]]:
    """A careful model calls the function whose name best matches the task, and a careless one the worst."""
    task_words = _words(task)
    ranked = sorted(functions, key=lambda function: -len(task_words & _words(function["name"])))
    function = ranked[0 if careful else -1]
    properties = function.get("parameters", {}).get("properties", {})
    arguments = {name: _example_of(schema) for name, schema in properties.items()}
    if "path" in arguments and (quoted := re.findall('"(.*)"', task)):  # as `tidegauge check` asks
        arguments["path"] = quoted[-1]
    text = json.dumps(arguments if careful or random.random() < 0.5 else {})
    opening = {"id": f"chatcmpl-tool-{random.getrandbits(64):016x}", "type": "function"}
    return [
        {**opening, "index": index, "function": {"name": function["name"]}},
        *({"index": index, "function": {"arguments": part}} for part in _in_tokens(text)),
    ]


def _words(text: str) -> set[str]:
    return set(re.findall("[a-z]+", text.lower()))


def _example_of(schema: dict[str, Any]) -> Any:
    return schema["enum"][0] if schema.get("enum") else _EXAMPLES.get(str(schema.get("type")))
