"""A scenario's `prompt_file`: one prompt a line, or one of the common JSON and CSV shapes of a data set."""

import re
from collections.abc import Iterator
from pathlib import Path

from telemetry.errors import BadInput
from telemetry.files import tables
from telemetry.files.json_items import json_items
from telemetry.files.text import read_small

_PROMPT_KEYS = ("prompt", "instruction", "question", "query", "text", "input", "content")
_TURN_KEYS = ("messages", "conversations", "conversation", "turns")
# A prompt may well begin with a bracket or a quote, but not with one of these.
_JSON_OPENING = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*(\{|"(\\.|[^"\\\n])*+"\s*[,\]]))')
_TABLE_SUFFIXES = (".csv", ".tsv")


def read_prompts(path: Path) -> list[str]:
    text = read_small(path)
    if _JSON_OPENING.match(text) or path.suffix.lower() in (".json", ".jsonl"):
        prompts = list(_from_json(path))
    elif path.suffix.lower() in _TABLE_SUFFIXES and (header := tables.find_header(path, _names_a_prompt)):
        rows = (dict(zip(header.names, cells, strict=False)) for _, cells in tables.cells(path, header))
        prompts = [_prompt_of(row) or "" for row in rows]
    else:
        prompts = text.splitlines()
    return [prompt.strip() for prompt in prompts if prompt.strip()]


def _names_a_prompt(names: list[str]) -> bool:
    return any(key in names for key in _PROMPT_KEYS)


def _from_json(path: Path) -> Iterator[str]:
    for number, item in enumerate(json_items(path), 1):
        if (prompt := _prompt_of(item)) is None:
            raise BadInput(
                f"{path}, item {number}: it holds no prompt. Give each item one of the keys "
                f"{', '.join((*_PROMPT_KEYS, *_TURN_KEYS))}, or save one prompt on each line as plain text."
            )
        yield prompt.encode(errors="replace").decode()


def _prompt_of(item: object) -> str | None:
    """An item's prompt. For a conversation, that is what its user said first."""
    if not isinstance(item, dict):
        return item if isinstance(item, str) else None
    fields = {str(key).lower(): value for key, value in item.items()}
    if isinstance(fields.get("body"), dict):  # a line of a batch file
        return _prompt_of(fields["body"])
    for key in (*_TURN_KEYS, *_PROMPT_KEYS):
        if isinstance(value := fields.get(key), list):
            return next(filter(None, map(_said_by_user, value)), None)
        if isinstance(value, str):
            material = (fields.get("input") or fields.get("context")) if key == "instruction" else None
            return f"{value}\n\n{material}" if material else value
    return None


def _said_by_user(turn: object) -> str | None:
    if not isinstance(turn, dict):
        return turn if isinstance(turn, str) else None
    if turn.get("role", turn.get("from")) not in ("user", "human"):
        return None
    said = turn.get("content", turn.get("value"))
    if not isinstance(said, list):
        return said if isinstance(said, str) else ""
    texts = [part.get("text") if isinstance(part, dict) else part for part in said]
    return "".join(text for text in texts if isinstance(text, str))
