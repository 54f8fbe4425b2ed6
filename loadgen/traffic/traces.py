"""Public trace formats, each read as a stream of rows in seconds and tokens."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from loadgen.traffic.lengths import LARGEST
from loadgen.traffic.sessions import Turn
from telemetry.errors import BadInput
from telemetry.files import tables
from telemetry.files.json_items import json_items
from telemetry.files.text import numbered_lines, open_text
from telemetry.files.times import LATEST_S, TimeReader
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
    input_length: Tokens
    output_length: Tokens
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)] | None = None
    hash_ids: list[int] | None = None


_CSV_COLUMNS = {
    "Azure": ("timestamp", "contexttokens", "generatedtokens"),
    "BurstGPT": ("timestamp", "requesttokens", "responsetokens"),
}
_FORMATS = (
    "Mooncake or Bailian (JSON Lines), Azure or BurstGPT (CSV), ShareGPT (a JSON array), WEKA (a JSON object), "
    "or the files of Claude Code, Codex or opencode"
)

_MOONCAKE_BLOCK_TOKENS = 512  # for each of a row's hash ids
_BAILIAN_BLOCK_TOKENS = 16
_UNANSWERED_TURN_TOKENS = 256  # asked for where a conversation records no answer
_SAMPLED_ROWS = 200  # from which the unit of a trace's times is guessed
_MOST_PLAUSIBLE_PER_S = 200  # the busiest public trace has under 10

Rows = Iterator[tuple[str, TraceRow]]  # each with its place in the file


class Trace(NamedTuple):
    format: str
    rows: Rows
    has_times: bool = True
    note: str | None = None  # on how it was read


def read_trace(path: Path, times: TimeReader) -> Trace:
    with open_text(path) as file:
        opening = file.read(1 << 16).lstrip()
    if not opening:
        raise BadInput(f"{path} is empty. A trace is {_FORMATS}.")
    if opening[0] == "[" or (opening[0] == "{" and '"conversations"' in opening):
        return Trace("ShareGPT", _sharegpt(path), has_times=False)
    if opening[0] == "{":
        # Bailian shares Mooncake's key names, but not its units.
        is_bailian = "chat_id" in opening.partition("\n")[0].lower()
        return Trace("Bailian", _json_lines(path, 1, _BAILIAN_BLOCK_TOKENS)) if is_bailian else _mooncake(path)
    for name, columns in _CSV_COLUMNS.items():
        if header := tables.find_header(path, set(columns).issubset):
            return Trace(name, _csv(path, header, columns, times if name == "Azure" else None))
    raise BadInput(f"{path} is not a trace that tidegauge knows. It reads {_FORMATS}.")


def _mooncake(path: Path) -> Trace:
    """Its times are whole milliseconds, but other tools write its keys with seconds, or with no time."""
    stamps = [row.timestamp for _, row in itertools.islice(_json_rows(path), _SAMPLED_ROWS)]
    if not (known := [stamp for stamp in stamps if stamp is not None]):
        return Trace("Mooncake", _json_lines(path, None, _MOONCAKE_BLOCK_TOKENS), has_times=False)
    span = max(known) - min(known)
    is_too_dense = span > 0 and (len(known) - 1) / (span / 1000) > _MOST_PLAUSIBLE_PER_S
    is_unix_seconds = 1e9 <= known[0] < LATEST_S
    if is_too_dense and (is_unix_seconds or any(stamp % 1 for stamp in known)):
        note = "The trace's timestamps were read as seconds, not as Mooncake's milliseconds. If not, add --speed 1000."
        return Trace("Mooncake", _json_lines(path, 1, _MOONCAKE_BLOCK_TOKENS), note=note)
    doubt = "The trace's times were read as milliseconds, which is very fast. If they are seconds, add --speed 0.001."
    return Trace("Mooncake", _json_lines(path, 0.001, _MOONCAKE_BLOCK_TOKENS), note=doubt if is_too_dense else None)


def _json_rows(path: Path) -> Iterator[tuple[int, _JsonRow]]:
    decode = msgspec.json.Decoder(_JsonRow, strict=False).decode
    for number, line in numbered_lines(path):
        try:
            yield number, decode(line)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path}, line {number}: {error}. Mend or remove that line.") from None


def _json_lines(path: Path, unit_s: float | None, block_tokens: int) -> Rows:
    """With no unit, the rows have no times."""
    for number, row in _json_rows(path):
        if (row.timestamp is None) != (unit_s is None):
            raise BadInput(f"{path}, line {number}: give every row a timestamp, or none of them.")
        at_s = 0 if unit_s is None else (row.timestamp or 0) * unit_s
        ids = row.hash_ids or []
        yield f"line {number}", TraceRow(at_s, row.input_length, row.output_length, ids, block_tokens)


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
    for number, item in enumerate(json_items(path), 1):
        turns: list[tuple[str, int]] = []
        try:
            for message in item["conversations"]:
                speaker, text = message["from"].strip().lower(), message["value"].encode(errors="replace").decode()
                if speaker in ("human", "user"):
                    turns.append((text, _UNANSWERED_TURN_TOKENS))
                elif turns and speaker != "system":
                    turns[-1] = (turns[-1][0], max(1, math.ceil(len(text) / CHARS_PER_TOKEN)))
        except (KeyError, TypeError, AttributeError):
            raise BadInput(
                f"{path}, item {number}: expected 'conversations', a list of {{from, value}}. A trace is {_FORMATS}."
            ) from None
        yield f"item {number}", TraceRow(0, 0, turns[0][1] if turns else 0, turns=turns)
