"""The questions, and what makes an answer right.

They ask only for copying, which the smallest model can do and which any damage to its attention or its cache spoils.
Each has one turn already answered, so that the reply is short. Every session has codes of its own: so no prompt is in a
cache by accident, no two answers depend on each other, and a code in the wrong reply has come from another session.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from loadgen.traffic.calibration import Calibration
from loadgen.traffic.prose import prose
from telemetry.records import Skill, fact_question
from telemetry.wire.api import Message
from telemetry.wire.http_reply import StreamedCall

_LETTERS = "BCDFGHJKMNPQRSTVWXZ"
_DIGITS = "23456789"
CODE = re.compile(f"[{_LETTERS}]{{4}}-[{_DIGITS}]{{5}}")
_MOST_CODES = 100_000  # remembered, so as to know one that turns up in another session's reply
_ECHOED_CODES = 2
_FACTS = 12  # asked of each long context
_TOKENS_PER_FACT = 14
# The facts lie in this first share of a context, since a wrong rotary base or window loses what is farthest back.
_FAR_SHARE = 0.25
_QUESTION_TOKENS = 80  # for what surrounds a long context: the template, the answered example and the question
_ONE_TOKEN_WORDS = ("the", "of", "and", "to", "in", "is", "it", "that", "for", "on", "with", "as", "at", "by", "or")
_READ_FILE = {
    "type": "function",
    "function": {
        "name": "read_file",
        "description": "Read a file.",
        "parameters": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
    },
}


@dataclass(frozen=True)
class Expected:
    texts: Sequence[str] = ()  # each must be in the reply
    tool: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)  # each must be among the call's

    def is_met_by(self, text: str, calls: Sequence[StreamedCall]) -> bool:
        if not all(wanted.casefold() in text.casefold() for wanted in self.texts):
            return False
        expects_call = self.tool or self.arguments
        return not expects_call or any(map(self._is_the_call, calls))

    def _is_the_call(self, call: StreamedCall) -> bool:
        try:
            given = json.loads(call.arguments or "{}")
        except (ValueError, RecursionError):
            return False
        has_arguments = isinstance(given, dict) and all(item in given.items() for item in self.arguments.items())
        return self.tool in (None, call.name) and has_arguments

    def __bool__(self) -> bool:
        return bool(self.texts or self.tool or self.arguments)

    def __str__(self) -> str:
        parts = list(self.texts)
        if self.tool or self.arguments:
            parts.append(f"{self.tool or ''}({json.dumps(self.arguments, ensure_ascii=False)})")
        return " ".join(parts)


@dataclass(frozen=True, kw_only=True)
class Question:
    skill: Skill
    name: str  # questions of one name are equally hard
    messages: list[Message]
    expected: Expected
    max_tokens: int
    codes: frozenset[str] = frozenset()  # every code of its session, any of which its reply may hold
    tools: list[dict[str, Any]] | None = None
    prompt_tokens: int | None = None  # if it was made to a size
    is_warm: bool = False  # its prompt should be in the server's cache
    is_twin: bool = False  # another question asks the very same, so its answer is no fresh evidence

    @property
    def as_twin(self) -> "Question":
        return replace(self, is_twin=True)

    @property
    def again(self) -> "Question":
        return replace(self, is_warm=True, is_twin=True)


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


class Questions:
    def __init__(self, random: Random) -> None:
        self._random = random
        self._given: dict[str, None] = {}  # the oldest first

    def foreign_code(self, question: Question, text: str) -> str | None:
        return next((code for code in CODE.findall(text) if code in self._given and code not in question.codes), None)

    def _codes(self, count: int) -> list[str]:
        draw = self._random.choices
        codes = [f"{''.join(draw(_LETTERS, k=4))}-{''.join(draw(_DIGITS, k=5))}" for _ in range(count)]
        self._given |= dict.fromkeys(codes)
        while len(self._given) > _MOST_CODES:
            del self._given[next(iter(self._given))]
        return codes

    def echo(self) -> Question:
        example, *asked = codes = self._codes(1 + _ECHOED_CODES)
        messages = [
            _user(f"Repeat this code: {example}"),
            _assistant(example),
            _user(f"Repeat these codes: {' '.join(asked)}"),
        ]
        return Question(
            skill=Skill.ECHO, name=Skill.ECHO, messages=messages, expected=Expected(asked), max_tokens=48,
            codes=frozenset(codes),
        )  # fmt: skip

    def tool(self) -> Question:
        """Builds have been seen to add spaces to a path, and to drop them."""
        [code] = self._codes(1)
        path = f"/srv/tide tables/{code}_v2.tar.gz"
        return Question(
            skill=Skill.TOOL, name=Skill.TOOL, messages=[_user(f'Read the file "{path}".')], tools=[_READ_FILE],
            expected=Expected(tool="read_file", arguments={"path": path}), max_tokens=64, codes=frozenset([code]),
        )  # fmt: skip

    def padded(self, echo: Question, tokens: int) -> Question:
        """The echo question after a system prompt, which is exactly `tokens` longer than it is for zero."""
        words = " ".join(self._random.choices(_ONE_TOKEN_WORDS, k=tokens + 1))
        system = {"role": "system", "content": f"Ignore these words: {words}"}
        return replace(echo, skill=Skill.BLOCK_EDGE, name=Skill.BLOCK_EDGE, messages=[system, *echo.messages])

    def facts(self, depth: int, calibration: Calibration) -> Iterator[Question]:
        """Questions on one long context. The first is asked cold and again from the cache, and then the others."""
        *asked, example = codes = self._codes(_FACTS + 1)
        filler_pieces = calibration.pieces(max(0, depth - _QUESTION_TOKENS - _TOKENS_PER_FACT * len(codes)))
        pieces_between = round(_FAR_SHARE * filler_pieces / _FACTS)
        pieces_after = [pieces_between] * _FACTS + [filler_pieces - pieces_between * _FACTS]
        parts = (
            f"Ticket {code} was issued.{prose(code, pieces).rstrip('.,?')}. "
            for code, pieces in zip(codes, pieces_after, strict=True)
        )

        def which(code: str) -> str:
            return f"Which ticket starts with {code[:4]}?"

        opening = [_user(f"{''.join(parts)}\n\n{which(example)}"), _assistant(f"Ticket {example}")]
        for number, code in enumerate(self._random.sample(asked, len(asked))):
            question = Question(
                skill=Skill.FACT, name=fact_question(depth), messages=[*opening, _user(which(code))], max_tokens=32,
                expected=Expected([code[5:]]), codes=frozenset(codes), prompt_tokens=depth, is_warm=number > 0,
            )  # fmt: skip
            yield question
            if number == 0:
                yield question.again

    def to_cancel(self) -> Question:
        """A long reply, whose codes are in the server's memory when it is broken off."""
        codes = self._codes(_ECHOED_CODES)
        text = f"Write a long story about the ships {' and '.join(codes)}. Name them in every sentence."
        return Question(
            skill=Skill.ECHO, name="cancelled", messages=[_user(text)], expected=Expected(), max_tokens=200,
            codes=frozenset(codes),
        )  # fmt: skip
