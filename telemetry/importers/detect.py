"""Telling what a file is from its first lines, and staging it."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import duckdb
import msgspec

from telemetry.errors import AmbiguousDate, BadInput
from telemetry.files import tables
from telemetry.files.text import MAX_LINE_CHARS, numbered_lines, open_bytes, open_text
from telemetry.importers.formats import LOG_FORMATS, events
from telemetry.importers.log_format import LogFormat, json_object
from telemetry.importers.staging import ImportTally, Options, ParsedRecord, stage
from telemetry.importers.table import Table, TableForm, literal_path, stage_table
from telemetry.importers.table_rows import match_columns
from telemetry.records import LogRole, Request
from telemetry.sql import quote
from telemetry.store.db import Db

T = TypeVar("T")
_SNIFFED_LINES, _SNIFFED_EVENT_LINES = 30, 5
_KEYS_BLOCK_CHARS, _MOST_KEYS = 1 << 18, 1000


@dataclass
class Source:
    path: Path
    name: str  # of its format, as an import shows it
    stage: Callable[[Db, ImportTally, bool], None]  # the last: whether the file ends without a newline
    log: LogFormat | None = None
    table: Table | None = None
    simulated: bool = False

    @property
    def role(self) -> LogRole | None:
        return self.log.role if self.log else LogRole.REQUEST_TABLE if self.table else None


def detect(path: Path, options: Options, db: Db) -> Source:
    with open_bytes(path) as file:
        if not path.is_file():
            raise BadInput(f"{path} is not a plain file. Save the data to a file first.")
        if file.read(4) == b"PAR1":
            return _parquet(path, options, db)
    lines = [line for _, line in itertools.islice(numbered_lines(path), _SNIFFED_LINES)]
    if not lines:
        return Source(path, "empty file", lambda *_: None)
    objects = [entry for line in lines if (entry := json_object(line))]
    keys = list(dict.fromkeys(key for entry in objects for key in entry))
    if match_columns(keys, options.columns):
        keys = _all_keys(path)
        return _table(Table(path, TableForm.JSONL, keys, match_columns(keys, options.columns) or {}), options)
    if header := tables.find_header(path, lambda names: bool(match_columns(names, options.columns))):
        return _table(
            Table(path, TableForm.CSV, header.names, match_columns(header.names, options.columns) or {}, header),
            options,
        )
    for line, log in itertools.product(lines, LOG_FORMATS):
        if parser := log.parser_for(line, options):
            marked = "simulated" in json_object(line) or line.endswith(" simulated=1")
            return _log(path, log, functools.partial(numbered_lines, path), parser, options, marked)
    if not objects and (header := tables.find_header(path, events.is_event_header)):
        parse_row = functools.partial(events.parse_csv_row, header, times=options.times)
        return _log(path, events.FORMAT, lambda: tables.cells(path, header), parse_row, options)
    if not objects and events.is_event_text(lines[:_SNIFFED_EVENT_LINES]):
        parse_line = functools.partial(events.parse_text_line, times=options.times)
        return _log(path, events.FORMAT, lambda: numbered_lines(path), parse_line, options)
    if re.match(r"\[\s*\{", "".join(lines[:2])):
        raise BadInput(f"{path} is one JSON array. Put one object on each line, as jq -c '.[]' does.")
    raise BadInput(
        f"{path} is in no format that tidegauge knows. A request table needs the columns sent_at and latency_ms "
        "(name others with --map sent_at=THEIRS); for an nginx log in your own format, give --log-format."
    )


def _all_keys(path: Path) -> list[str]:
    """A key such as `error` may first appear late in the file."""
    seen: dict[str, object] = {}
    decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])
    with open_text(path) as file:
        while block := file.read(_KEYS_BLOCK_CHARS) + file.readline(MAX_LINE_CHARS):
            try:
                entries = decoder.decode_lines(block)
            except (ValueError, RecursionError):
                entries = [entry for line in block.split("\n") if (entry := json_object(line))]
            seen |= dict.fromkeys(sorted(set().union(*entries) - seen.keys()) if len(seen) < _MOST_KEYS else ())
    return list(seen)


def _parquet(path: Path, options: Options, db: Db) -> Source:
    try:
        names = list(db.columns(f"FROM read_parquet({literal_path(path)}, hive_partitioning = false)"))
    except duckdb.Error as error:
        raise BadInput(f"{path} is not a readable Parquet file: {str(error).splitlines()[0]}") from None
    if not (positions := match_columns(names, options.columns)):
        raise BadInput(f"{path} needs the columns sent_at and latency_ms. Name others with --map sent_at=THEIRS.")
    return _table(Table(path, TableForm.PARQUET, names, positions), options)


def _table(table: Table, options: Options) -> Source:
    if missing := [theirs for ours, theirs in options.columns.items() if ours not in table.positions]:
        raise BadInput(f"--map: {table.path} has no column '{missing[0]}'. It has: {', '.join(table.names[:40])}.")

    def stage_it(db: Db, tally: ImportTally, last_line_open: bool) -> None:
        stage_table(db, table, tally, options, last_line_open and table.form != TableForm.PARQUET)

    return Source(table.path, f"request table ({table.form})", stage_it, table=table)


def _log(
    path: Path,
    log: LogFormat,
    read_rows: Callable[[], Iterator[tuple[int, T]]],
    parse: Callable[[T], ParsedRecord | None],
    options: Options,
    simulated: bool = False,
) -> Source:
    def stage_it(db: Db, tally: ImportTally, last_line_open: bool) -> None:
        for table in ("requests", "events"):
            db.execute(f"ALTER TABLE {tally.staged(table)} ALTER log_role SET DEFAULT {quote(log.role)}")
        stage(db, _parsed(read_rows(), parse, tally, last_line_open), tally, options)

    return Source(path, log.name, stage_it, log=log, simulated=simulated)


def _parsed(
    rows: Iterator[tuple[int, T]], parse: Callable[[T], ParsedRecord | None], tally: ImportTally, last_line_open: bool
) -> Iterator[ParsedRecord]:
    failed: tuple[int, Exception] | None = None  # rejected only once a row follows: the last may be torn
    record = None
    for number, row in rows:
        if failed:
            tally.reject(*failed)
        try:
            failed, record = None, parse(row)
        except (ValueError, RecursionError, OverflowError) as error:
            failed, record = (number, error), None
        if record:
            yield record
        tally.passed_over += not (record or failed)
    if failed and last_line_open and not isinstance(failed[1], AmbiguousDate):
        tally.torn_last_line = True
    elif failed:
        tally.reject(*failed)
    if last_line_open and isinstance(record, Request):
        tally.last_request_id = record.request_id
