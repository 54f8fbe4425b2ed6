"""llama-benchy's results, as Markdown, CSV or JSON. They have a grid's means, and no single request."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from telemetry.errors import BadInput
from telemetry.files.tables import NULLS, plain_name, read_number
from telemetry.files.text import open_text, read_small

_OPENING_CHARS = 1 << 16
_FEWEST_DELIMITERS = 3  # a line with fewer is prose
_MOST_ROWS = 1000
_MOST_USERS = 1024
_MOST_TOKENS = 10_000_000
_TEST = re.compile(r"(ctx_)?(pp|tg)(\d*)(?:\s*@\s*d(\d+))?(?:\s*\(c(\d+)\))?", re.IGNORECASE | re.ASCII)
# By each figure's name here: its columns in Markdown, and the stem of its two in CSV
_COLUMNS = {
    "total_per_s": ("tstotal", "ts"),
    "each_per_s": ("tsreq",),
    "first_chunk_ms": ("ttfrms", "ttfr"),
    "prefill_ms": ("estpptms", "estppt"),
    "ttft_ms": ("e2ettftms", "e2ettft"),
}


class Mean(msgspec.Struct):
    mean: Annotated[float, msgspec.Meta(ge=0, le=1e15)]
    std: Annotated[float, msgspec.Meta(ge=0, le=1e15)] | None = None
    values: list[float] = []


class Row(NamedTuple):
    """One `pp` or `tg` row."""

    model: str
    is_prefill: bool
    is_context: bool  # it timed the loading of the context, which the next rows then found cached
    tokens: int
    depth: int
    users: int
    figures: dict[str, Mean]  # by the names in `_COLUMNS`


class _Benchmark(msgspec.Struct):
    concurrency: int
    context_size: int
    prompt_size: int
    response_size: int
    is_context_prefill_phase: bool = False
    pp_throughput: Mean | None = None
    pp_req_throughput: Mean | None = None
    tg_throughput: Mean | None = None
    tg_req_throughput: Mean | None = None
    ttfr: Mean | None = None
    est_ppt: Mean | None = None
    e2e_ttft: Mean | None = None


class _Report(msgspec.Struct):
    benchmarks: list[_Benchmark]
    model: str = ""


def is_llama_benchy(path: Path) -> bool:
    with open_text(path) as file:
        opening = file.read(_OPENING_CHARS)
    return _is_json(opening) or any(map(_header_of, opening.splitlines()))


def read_rows(path: Path) -> list[Row]:
    text = read_small(path)
    rows = list(_json_rows(path, text) if _is_json(text) else _table_rows(path, text))
    if not rows:
        raise BadInput(f"{path} has llama-benchy's header, and no results. Run llama-benchy again.")
    if len(rows) > _MOST_ROWS:
        raise BadInput(f"{path} has over {_MOST_ROWS:,} rows, which is the limit. Import a part of it.")
    if not all(map(_is_in_range, rows)):
        raise BadInput(f"{path}: a test must have 1 to {_MOST_USERS:,} users, and at most {_MOST_TOKENS:,} tokens.")
    return rows


def _is_in_range(row: Row) -> bool:
    return 1 <= row.users <= _MOST_USERS and 0 <= row.tokens <= _MOST_TOKENS and 0 <= row.depth <= _MOST_TOKENS


def _is_json(text: str) -> bool:
    return text.lstrip().startswith("{") and '"benchmarks"' in text and '"latency_mode"' in text


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    try:
        report = msgspec.json.decode(text, type=_Report, strict=False)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not llama-benchy's whole JSON: {error}. Save it with --save-result.") from None
    for run in report.benchmarks:
        prefill = (run.pp_throughput, run.pp_req_throughput, run.ttfr, run.est_ppt, run.e2e_ttft)
        decode = (run.tg_throughput, run.tg_req_throughput)
        for is_prefill, tokens, means in ((True, run.prompt_size, prefill), (False, run.response_size, decode)):
            if figures := {name: mean for name, mean in zip(_COLUMNS, means, strict=False) if mean}:
                is_context = run.is_context_prefill_phase
                yield Row(report.model, is_prefill, is_context, tokens, run.context_size, run.concurrency, figures)


def _header_of(line: str) -> tuple[str, list[str]] | None:
    """The delimiter and the plain column names, if the line is a table's header."""
    if "e2ettft" not in plain_name(line[:1000]):
        return None
    delimiter = max("|,;\t", key=line.count)
    names = list(map(plain_name, _cells(line, delimiter)))
    return (delimiter, names) if {"test", "testname"} & set(names) else None


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _table_rows(path: Path, text: str) -> Iterator[Row]:
    """A file may hold several tables, with prose around them."""
    header = None
    for number, line in enumerate(text.splitlines(), 1):
        try:
            if found := _header_of(line):
                header = found
            elif header and line.count(header[0]) >= _FEWEST_DELIMITERS and re.search(r"\w", line):
                delimiter, names = header
                cells = _cells(line, delimiter)
                if len(cells) < len(names) or any(cells[len(names) :]):
                    raise ValueError(f"{len(cells)} cells under {len(names)} columns")
                yield _row(dict(zip(names, cells, strict=False)), has_decimal_comma=delimiter == ";")
        except (ValueError, csv.Error) as error:
            raise BadInput(f"{path}, line {number}: {error}. Mend or remove that line.") from None


def _row(cells: dict[str, str], has_decimal_comma: bool) -> Row:
    name = " ".join((cells.get("test") or cells.get("testname", "")).strip("*`").split())
    if not (test := _TEST.fullmatch(name)) or not (test[3] or test[1]):
        raise ValueError(f"'{name[:40]}' is not a test's name, such as 'pp2048 @ d4096 (c2)'")
    figures = {}
    for figure, columns in _COLUMNS.items():
        for column in columns:
            if mean := _mean_in(cells, column, has_decimal_comma):
                figures[figure] = mean
    if "total_per_s" not in figures:
        raise ValueError(f"'{name}' has no t/s")
    context_prefix, phase, tokens, depth, users = test.groups()
    return Row(
        model=cells.get("model", ""),
        is_prefill=phase.lower() == "pp",
        is_context=bool(context_prefix),
        tokens=int(tokens or 0),
        depth=int(depth or 0),
        users=int(users or 1),
        figures=figures,
    )


def _mean_in(cells: dict[str, str], column: str, has_decimal_comma: bool) -> Mean | None:
    """Markdown has a mean and its deviation in one cell, and CSV has a column for each."""
    if column in cells:
        parts = re.split(r"[^\x00-\x7f]+|\+/?-|\?+", cells[column])  # the plus-minus sign may have been mangled
    else:
        parts = [cells.get(f"{column}mean", ""), cells.get(f"{column}std", "")]
    mean, std, *_ = (
        None if part.strip().lower() in NULLS else read_number(part, column, decimal_comma=has_decimal_comma)
        for part in [*parts, ""]
    )
    return None if mean is None else Mean(mean, std)
