"""Public trace formats, each read as a stream of rows in seconds and tokens."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec

from loadgen.traffic.lengths import LARGEST
from loadgen.traffic.sessions import Turn
from telemetry.errors import BadInput
from telemetry.files import tables
from telemetry.files.text import MAX_LINE_CHARS, numbered_lines, open_text
from telemetry.files.times import TimeReader
from telemetry.units import CHARS_PER_TOKEN

Tokens = Annotated[int, msgspec.Meta(ge=0, le=LARGEST)]


class TraceRow(msgspec.Struct, array_like=True, omit_defaults=True):
    at_s: float
    prompt_tokens: int
    output_tokens: int
    block_ids: list[int] = []
    block_tokens: int = 0
    kind: str = "replay"
    visitor: str | None = None
    turns: list[tuple[str, int]] = []  # a conversation: what is said, and the length of each answer
    copy: int = 0
    session: list[Turn] = []  # in place of the sizes above
    lasted_s: float = 0  # until its last turn was sent


class _JsonRow(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]
    input_length: Tokens
    output_length: Tokens
    hash_ids: list[int] | None = None


_CSV_COLUMNS = {
    "Azure": ("timestamp", "contexttokens", "generatedtokens"),
    "BurstGPT": ("timestamp", "requesttokens", "responsetokens"),
}
_FORMATS = "Mooncake or Bailian (JSON Lines), Azure or BurstGPT (CSV), ShareGPT (a JSON array) or WEKA (a JSON object)"

Rows = Iterator[tuple[str, TraceRow]]  # each with its place in the file


def read_trace(path: Path, times: TimeReader) -> tuple[str, Rows]:
    """The format's name, and its rows."""
    with open_text(path) as file:
        opening = file.read(1 << 16).lstrip()
    if not opening:
        raise BadInput(f"{path} is empty. A trace is {_FORMATS}.")
    if opening[0] == "[" or (opening[0] == "{" and '"conversations"' in opening):
        return "ShareGPT", _sharegpt(path)
    if opening[0] == "{":
        # Bailian shares Mooncake's key names, but not its units.
        is_bailian = "chat_id" in opening.partition("\n")[0].lower()
        return ("Bailian", _json_lines(path, 1, 16)) if is_bailian else ("Mooncake", _json_lines(path, 0.001, 512))
    for name, columns in _CSV_COLUMNS.items():
        if header := tables.find_header(path, set(columns).issubset):
            return name, _csv(path, header, columns, times if name == "Azure" else None)
    raise BadInput(f"{path} is not a trace that tidegauge knows. It reads {_FORMATS}.")


def _json_lines(path: Path, unit_s: float, block_tokens: int) -> Rows:
    decode = msgspec.json.Decoder(_JsonRow, strict=False).decode
    for number, line in numbered_lines(path):
        try:
            row = decode(line)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path}, line {number}: {error}. Mend or remove that line.") from None
        ids = row.hash_ids or []
        yield f"line {number}", TraceRow(row.timestamp * unit_s, row.input_length, row.output_length, ids, block_tokens)


def _csv(path: Path, header: tables.Header, columns: tuple[str, ...], times: TimeReader | None) -> Rows:
    comma = header.delimiter == ";"
    for number, cells in tables.cells(path, header):
        try:
            row = tables.named(header, cells)
            when = row.get("timestamp", "")
            if comma and re.fullmatch(tables.GROUPED, when):
                raise ValueError(
                    f"Timestamp '{when}' could be a fraction or thousands; save it with commas between cells"
                )
            at_s = times.read(when) if times else tables.read_number(when, "Timestamp", decimal_comma=comma)
            prompt, output = (int(tables.read_number(row.get(name, ""), name, True, comma)) for name in columns[1:])
            if max(prompt, output) > LARGEST:
                raise ValueError(f"over the limit of {LARGEST:,} tokens")
        except ValueError as error:
            raise BadInput(f"{path}, line {number}: {error}. Mend or remove that line.") from None
        yield f"line {number}", TraceRow(at_s, prompt, output, visitor=row.get("sessionid") or None)


def _sharegpt(path: Path) -> Rows:
    for number, item in enumerate(_json_items(path), 1):
        turns: list[tuple[str, int]] = []
        try:
            for message in item["conversations"]:
                speaker, text = message["from"].strip().lower(), message["value"].encode(errors="replace").decode()
                if speaker in ("human", "user"):
                    turns.append((text, 256))
                elif turns and speaker != "system":
                    turns[-1] = (turns[-1][0], max(1, math.ceil(len(text) / CHARS_PER_TOKEN)))
        except (KeyError, TypeError, AttributeError):
            raise BadInput(
                f"{path}, item {number}: expected 'conversations', a list of {{from, value}}. A trace is {_FORMATS}."
            ) from None
        yield f"item {number}", TraceRow(0, 0, turns[0][1] if turns else 0, turns=turns)


def _json_items(path: Path) -> Iterator[Any]:
    """The items of one JSON array, or of JSON Lines, without holding them all."""
    decoder = json.JSONDecoder()
    with open_text(path) as file:
        text, count = file.read(1 << 16).lstrip(), 0
        closer = "]" if text.startswith("[") else ""
        text = text.removeprefix("[")
        while True:
            text = text.lstrip(", \t\n")
            try:
                item, end = decoder.raw_decode(text)
            except (ValueError, RecursionError) as error:
                if len(text) <= MAX_LINE_CHARS and (more := file.read(max(1 << 16, len(text)))):
                    text += more
                    continue
                if text.strip() == closer:
                    return
                why = getattr(error, "msg", "nested too deeply")
                raise BadInput(f"{path}, item {count + 1}: not JSON ({why}), or over 4 MiB. Mend it.") from None
            text, count = text[end:], count + 1
            yield item
