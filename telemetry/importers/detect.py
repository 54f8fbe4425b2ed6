"""Tells what a file is from its first lines, and gives the `Source` that stages it.

The kinds are tried from the most to the least distinctive: Parquet, a JSON array, a result of `vllm bench serve`, a
request table, a program's log in any envelope, a log in CSV, and a list of events. If none fits, later lines are tried
as a log. Otherwise the file is refused, with advice from `unusable.py`.
"""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import duckdb
import msgspec

from telemetry.errors import BadInput
from telemetry.files import tables
from telemetry.files.text import MAX_LINE_BYTES, numbered_lines, open_bytes, open_text, read_small
from telemetry.importers.access_rows import AccessRows
from telemetry.importers.bulk import lines_left
from telemetry.importers.envelopes import BARE, Envelope, NumberedLines, bare, likely_envelopes
from telemetry.importers.formats import LOG_FORMATS, events, systemd, vllm_bench
from telemetry.importers.lines import Line, json_object
from telemetry.importers.log_format import LogFile, LogFormat
from telemetry.importers.log_reader import LogReader
from telemetry.importers.staging import ImportTally, Options, stage
from telemetry.importers.table import stage_table
from telemetry.importers.table_cells import Table, TableForm, literal_path
from telemetry.importers.table_rows import match_columns
from telemetry.importers.unusable import refusal
from telemetry.records import LogRole
from telemetry.store.db import CONFIG, Db

_OPENING_CHARS = 4096
# A log is known by this much of its start. A container may say a great deal before its first request.
_SNIFFED_LINES = 2000
_SNIFFED_CHARS = 8 << 20
_SKIMMED_LINES = 1_000_000  # how far to look for a log whose start is in no known format
_SNIFFED_TABLE_LINES = 30
_SNIFFED_EVENT_LINES = 5
_MOST_LITELLM_ROWS = 10_000  # where its older /spend/logs stops
_KEYS_BLOCK_CHARS = 1 << 18
_MOST_KEYS = 1000  # bounds the memory for a file whose every row has new keys
_ARRAY = re.compile(r'\s*(\{\s*"data"\s*:\s*)?\[\s*\{')


@dataclass
class Source:
    path: Path
    stage: Callable[[Db, LogFile, bool], None]  # the bool says that the file ends without a newline
    logs: list[LogFormat] = field(default_factory=list)  # those of its first lines, and once it is staged, of all
    table: Table | None = None
    simulated: bool = False

    @property
    def name(self) -> str:
        """The name of its format, as an import shows it."""
        if self.table:
            return f"request table ({self.table.form})"
        return " + ".join(log.name for log in self.logs) or "empty file"

    @property
    def role(self) -> LogRole | None:
        """A file of several formats takes the role that comes first in `LogRole`."""
        if self.table:
            return LogRole.REQUEST_TABLE
        return min((log.role for log in self.logs), key=list(LogRole).index, default=None)


class _LiteLlmPage(msgspec.Struct):
    data: list[dict[str, object]]
    total: int | None = None


def detect(path: Path, options: Options) -> Source:
    with open_bytes(path) as file:
        if not path.is_file():
            raise BadInput(f"{path} is not a plain file. Save the data to a file first.")
        if file.read(4) == b"PAR1":
            return _parquet(path, options)
    with open_text(path) as text:
        opening = text.read(_OPENING_CHARS)
    if _ARRAY.match(opening):
        return _array(path, opening, options)
    if vllm_bench.OPENING.match(opening):
        sent = list(enumerate(vllm_bench.request_lines(path), 1))
        return _log(path, [vllm_bench.FORMAT], [vllm_bench.FORMAT], lambda *_: iter(sent))
    rows = _first_rows(path)
    if not rows:
        return Source(path, lambda *_: None)
    lines = [line for _, line in rows[:_SNIFFED_TABLE_LINES]]
    objects = [entry for line in lines if (entry := json_object(line))]
    keys = list(dict.fromkeys(key for entry in objects for key in entry))
    if match_columns(keys, options.columns):
        keys = _all_keys(path)
        return _table(Table(path, TableForm.JSONL, keys, match_columns(keys, options.columns) or {}), options)
    if header := tables.find_header(path, lambda names: bool(match_columns(names, options.columns))):
        positions = match_columns(header.names, options.columns) or {}
        return _table(Table(path, TableForm.CSV, header.names, positions, header), options)
    if source := _text_log(path, rows, options):
        return source
    if not objects and (source := _csv_log(path)):
        return source
    if _formats_of(list(bare(rows[:_SNIFFED_TABLE_LINES])), [events.FORMAT], options):
        return _log(path, [events.FORMAT], [events.FORMAT], lambda *_: bare(numbered_lines(path)))
    if not objects and events.is_event_text(lines[:_SNIFFED_EVENT_LINES]):
        as_text = [events.TEXT_FORMAT]
        return _log(path, as_text, as_text, lambda *_: bare(numbered_lines(path)))
    # Another program may have had much to say first.
    skimmed = itertools.islice(numbered_lines(path), _SNIFFED_LINES, _SKIMMED_LINES)
    later = list(collections.deque(skimmed, maxlen=_SNIFFED_LINES))
    if later and (source := _text_log(path, later, options)):
        return source
    raise refusal(path, "\n".join(line[:_OPENING_CHARS] for line in lines))


def _first_rows(path: Path) -> list[tuple[int, str]]:
    rows, chars = [], 0
    for row in itertools.islice(numbered_lines(path), _SNIFFED_LINES):
        rows.append(row)
        chars += len(row[1])
        if chars > _SNIFFED_CHARS:
            break
    return rows


def _formats_of(lines: list[tuple[int, Line]], formats: Sequence[LogFormat], options: Options) -> list[LogFormat]:
    """The formats of these lines in the order that they appear, up to and including the first access log."""
    file = LogFile(options, ImportTally("", ""), "")
    found = (next((log for log in formats if log.parser_for(line, file)), None) for _, line in lines)
    detected = []
    for log in filter(None, found):
        if log not in detected:
            detected.append(log)
        if log.role is LogRole.PROXY_ACCESS:
            break
    return detected


def _text_log(path: Path, rows: list[tuple[int, str]], options: Options) -> Source | None:
    envelopes = [*likely_envelopes(rows), BARE]
    if options.log_format:  # which may itself begin with a time
        envelopes.insert(0, BARE)
    for envelope in envelopes:
        lines = list(envelope.unwrap(rows))
        detected = _formats_of(lines, LOG_FORMATS, options)
        if not detected and any(line.journal for _, line in lines):
            detected = [systemd.FORMAT]
        if detected:
            read_lines = functools.partial(_text_lines, path, envelope, lines, detected[-1])
            source = _log(path, LOG_FORMATS, detected, read_lines, envelope is not BARE)
            source.simulated = any(
                "simulated" in line.fields or line.text.endswith(" simulated=1") for _, line in lines
            )
            return source
    return None


def _text_lines(
    path: Path,
    envelope: Envelope,
    opening: list[tuple[int, Line]],
    log: LogFormat,
    db: Db,
    file: LogFile,
    rows: AccessRows,
) -> NumberedLines:
    """The lines that Python is to read. DuckDB takes those of an access log that are laid out like its first."""
    file.opening = [line for _, line in opening]
    own = (pair for pair in opening if _formats_of([pair], LOG_FORMATS, file.options) == [log])
    if log.role is LogRole.PROXY_ACCESS and (first := next(own, None)) and (bulk := log.bulk_for(first[1], file)):
        return envelope.unwrap(lines_left(db, path, bulk, envelope, first[0], file, rows))
    return envelope.unwrap(numbered_lines(path))


def _csv_log(path: Path) -> Source | None:
    for log in (*LOG_FORMATS, events.FORMAT):
        if log.is_header and (header := tables.find_header(path, log.is_header)):
            return _log(path, [log], [log], functools.partial(_csv_rows, path, header, log is events.FORMAT))
    return None


def _csv_rows(path: Path, header: tables.Header, is_of_events: bool, *_: object) -> NumberedLines:
    for number, cells in tables.cells(path, header):
        try:
            row = tables.named(header, events.whole_cells(header, cells) if is_of_events else cells)
            if len(row) < len(header.names) and not is_of_events:
                raise ValueError(f"{len(cells)} cells under {len(header.names)} columns")
            padded = (row.get(name, "") for name in header.names)
            yield number, Line("", dict(zip(header.written, padded, strict=True)))
        except ValueError as error:
            yield number, Line("", problem=str(error))


def _array(path: Path, opening: str, options: Options) -> Source:
    """A JSON array of rows, as LiteLLM's API gives. The rows are numbered as if each were a line."""
    if '"conversations"' in opening:
        raise refusal(path, opening)
    text = read_small(path)
    try:
        read = msgspec.json.decode(text, type=list[dict[str, object]] | _LiteLlmPage)
    except (ValueError, RecursionError):
        read = []
    entries = read.data if isinstance(read, _LiteLlmPage) else read
    lines = [(number, Line("", entry)) for number, entry in enumerate(entries, 1)]

    def read_lines(_db: Db, file: LogFile, _rows: AccessRows) -> NumberedLines:
        if isinstance(read, _LiteLlmPage) and (read.total or 0) > len(lines):
            file.warn(f"it is one page, with {len(lines):,} of {read.total:,} rows. Import the other pages with it.")
        elif len(lines) == _MOST_LITELLM_ROWS:
            file.warn(f"LiteLLM's /spend/logs stops at the latest {len(lines):,} rows. Page through /spend/logs/v2.")
        return iter(lines)

    if detected := _formats_of(lines[:1], [log for log in LOG_FORMATS if log.is_header], options):
        return _log(path, detected, detected, read_lines)
    raise BadInput(f"{path} is one JSON array. Put one object on each line, as jq -c '.[]' does.")


def _all_keys(path: Path) -> list[str]:
    """A key such as `error` may first appear late in the file."""
    seen: dict[str, object] = {}
    decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])
    with open_text(path) as file:
        while block := file.read(_KEYS_BLOCK_CHARS) + file.readline(MAX_LINE_BYTES):
            try:
                entries = decoder.decode_lines(block)
            except (ValueError, RecursionError):
                entries = [entry for line in block.split("\n") if (entry := json_object(line))]
            if len(seen) < _MOST_KEYS:
                new_keys = set().union(*entries) - seen.keys()
                seen |= dict.fromkeys(sorted(new_keys))
    return list(seen)


def _parquet(path: Path, options: Options) -> Source:
    try:
        with duckdb.connect(config=CONFIG) as connection:
            names = list(Db(connection).columns(f"FROM read_parquet({literal_path(path)}, hive_partitioning = false)"))
    except duckdb.Error as error:
        raise BadInput(f"{path} is not a readable Parquet file: {str(error).splitlines()[0]}") from None
    if not (positions := match_columns(names, options.columns)):
        raise BadInput(f"{path} needs the columns sent_at and latency_ms. Name others with --map sent_at=THEIRS.")
    return _table(Table(path, TableForm.PARQUET, names, positions), options)


def _table(table: Table, options: Options) -> Source:
    if missing := [theirs for ours, theirs in options.columns.items() if ours not in table.positions]:
        raise BadInput(f"--map: {table.path} has no column '{missing[0]}'. It has: {', '.join(table.names[:40])}.")

    def stage_it(db: Db, file: LogFile, last_line_open: bool) -> None:
        stage_table(db, table, file.tally, options, last_line_open and table.form != TableForm.PARQUET)

    return Source(table.path, stage_it, table=table)


def _log(
    path: Path,
    formats: Sequence[LogFormat],
    detected: list[LogFormat],
    read_lines: Callable[[Db, LogFile, AccessRows], NumberedLines],
    is_wrapped: bool = False,
) -> Source:
    def stage_it(db: Db, file: LogFile, last_line_open: bool) -> None:
        reader, rows = LogReader(formats, file, is_wrapped), AccessRows(db, file)
        records = reader.records(read_lines(db, file, rows), last_line_open)
        with db.transaction():  # a commit for each batch would cost as much as its rows
            stage(db, rows.without_entries(records), file.tally, file.options)
        rows.add_to_staged_requests()
        if reader.ends_in_an_open_entry:
            file.tally.last_request_id = rows.last_request_id
        source.logs = reader.found or detected
        file.tally.format = source.name

    source = Source(path, stage_it, detected)
    return source
