"""`check --cases`: the user's own prompts, each with what a right answer holds."""

import hashlib
import itertools
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from loadgen.probing.questions import Expected, Question
from telemetry.errors import BadInput, suggestion
from telemetry.files.config import Strict
from telemetry.files.json_items import json_items
from telemetry.records import Skill
from telemetry.wire.tool_calls import offered_schemas

MOST_CASES = 5000
_EXAMPLE = '{"prompt": "What is 6 times 7?", "expect": {"text": "42"}}'


class _Expect(Strict):
    text: str | list[str] = []
    tool: str | None = None
    arguments: dict[str, Any] = {}


class _Case(Strict):
    expect: _Expect
    name: Annotated[str, msgspec.Meta(max_length=60)] = "case"
    prompt: str = ""
    messages: list[dict[str, Any]] = []
    tools: list[dict[str, Any]] = []
    max_tokens: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)] = 256


def read_cases(path: Path) -> list[Question]:
    items = list(itertools.islice(json_items(path), MOST_CASES + 1))
    if not 0 < len(items) <= MOST_CASES:
        raise BadInput(f"{path} must hold from 1 to {MOST_CASES:,} cases, each such as {_EXAMPLE}.")
    found = {}
    for number, item in enumerate(items, 1):
        try:
            question = _question(msgspec.convert(item, _Case))
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path}, case {number}: {_problem(str(error))} A case looks like {_EXAMPLE}.") from None
        found[question.name] = question
    return list(found.values())


def _problem(error: str) -> str:
    if unknown := re.match(r"Object contains unknown field `(.*?)`", error):
        keys = (_Expect if "$.expect" in error else _Case).__struct_fields__
        return f"there is no key '{unknown[1][:60]}'. {suggestion(unknown[1], keys)}"
    return error.replace("`", "'") + "."


def _question(case: _Case) -> Question:
    expect = case.expect
    texts = list(filter(None, [expect.text] if isinstance(expect.text, str) else expect.text))
    if bool(case.prompt) == bool(case.messages):
        raise ValueError("give either a prompt or messages")
    if not all(isinstance(message.get("role"), str) for message in case.messages):
        raise ValueError("each message needs a role")
    if not (texts or expect.tool or expect.arguments):
        raise ValueError("expect needs a text, a tool or arguments")
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in case.tools]
    offered = offered_schemas(tools)
    if len(offered) < len(tools):
        raise ValueError("each tool needs a name of its own")
    if (expect.tool and expect.tool not in offered) or (expect.arguments and not offered):
        raise ValueError("the expected tool is not among its tools")
    # A case that has been edited is another question, and is not compared with its earlier self.
    digest = hashlib.sha256(msgspec.json.encode(case, order="sorted")).hexdigest()[:8]
    return Question(
        skill=Skill.CASE,
        name=f"{case.name} #{digest}",
        messages=case.messages or [{"role": "user", "content": case.prompt}],
        expected=Expected(texts, expect.tool, expect.arguments),
        max_tokens=case.max_tokens,
        tools=tools or None,
    )
