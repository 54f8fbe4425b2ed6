"""Telling what a file is from its first lines, and staging it."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import msgspec

from telemetry.errors import BadInput
from telemetry.files import tables
from telemetry.files.text import MAX_LINE_CHARS, numbered_lines, open_bytes, open_text
from telemetry.files.times import AmbiguousDate, TimeReader
from telemetry.importers import events, fpga, nginx
from telemetry.importers.staging import Account, Imported, LineParser, Options, stage
from telemetry.importers.table import Table, literal_path, stage_table
from telemetry.importers.table_rows import match_columns
from telemetry.records import Request
from telemetry.store.db import Db

T = TypeVar("T")
ACCESS_LOG, FPGA_LOG, ROTATION_LOG = "nginx access log", "FPGA server log", "FPGA rotation events"
_SNIFFED_LINES = 30


@dataclass
class Source:
    path: Path
    format: str
    stage: Callable[[Db, Account, bool], None]  # the last: whether the file ends without a newline
    simulated: bool = False


def detect(path: Path, options: Options, db: Db) -> Source:
    with open_bytes(path) as file:
        if not path.is_file():
            raise BadInput(f"{path} is not a plain file. Save the data to a file first.")
        if file.read(4) == b"PAR1":
            return _parquet(path, options, db)
    lines = [line for _, line in itertools.islice(numbered_lines(path), _SNIFFED_LINES)]
    if not lines:
        return Source(path, "empty file", lambda *_: None)
    objects = [entry for line in lines if (entry := _json_object(line))]
    keys = list(dict.fromkeys(key for entry in objects for key in entry))
    if match_columns(keys, options.columns):
        keys = _all_keys(path)
        return _table(Table(path, "jsonl", keys, match_columns(keys, options.columns) or {}), options)
    if header := tables.find_header(path, lambda names: bool(match_columns(names, options.columns))):
        return _table(
            Table(path, "csv", header.names, match_columns(header.names, options.columns) or {}, header), options
        )
    for line in lines:
        if found := _line_format(line, options):
            marked = "simulated" in (_json_object(line) or ()) or line.endswith(" simulated=1")
            return Source(path, found[0], functools.partial(_stage_lines, path, found[1], options), marked)
    if not objects and (header := tables.find_header(path, events.is_event_header)):
        return Source(path, "events", functools.partial(_stage_event_rows, path, header, options))
    if not objects and _is_event_text(lines[:5]):
        parser = functools.partial(events.parse_text_line, times=options.times)
        return Source(path, "events", functools.partial(_stage_lines, path, parser, options))
    if re.match(r"\[\s*\{", "".join(lines[:2])):
        raise BadInput(f"{path} is one JSON array. Put one object on each line, as jq -c '.[]' does.")
    raise BadInput(
        f"{path} is in no format that tidegauge knows. A request table needs the columns sent_at and latency_ms "
        "(name others with --map sent_at=THEIRS); for an nginx log in your own format, give --log-format."
    )


def _line_format(line: str, options: Options) -> tuple[str, LineParser] | None:
    entry, times = _json_object(line) or {}, options.times
    if entry.get("type") in ("telemetry", "rollup"):
        return FPGA_LOG, fpga.parse_log_line
    if entry.get("event") in fpga.ROTATION_EVENTS and "epoch" in entry:
        return ROTATION_LOG, functools.partial(fpga.parse_rotation_line, times=times)
    if "__REALTIME_TIMESTAMP" in entry:
        return "systemd journal", functools.partial(events.parse_journal_line, times=times)
    if nginx.is_error_line(line):
        return "nginx error log", functools.partial(nginx.parse_error_line, times=times)
    if reader := nginx.access_reader(line, options.log_format):
        with contextlib.suppress(ValueError):
            nginx.AccessLog(reader, options)(line)  # it lends the error log its zone, even if it holds nothing new
        return ACCESS_LOG, nginx.AccessLog(reader, options)
    if events.is_event_header(list(map(tables.plain_name, entry))):
        return "events", functools.partial(events.parse_json_line, times=times)
    return None


def _is_event_text(lines: list[str]) -> bool:
    """A time, then words. A table or an access log that we failed to know must not pass for events."""
    read = 0
    for line in lines:
        with contextlib.suppress(ValueError):
            event = events.parse_text_line(line, TimeReader(date_order="dmy"))
            read += event is None or (event.text[:1].isalpha() and not {"POST", "GET"} & set(event.text.split()))
    return read == len(lines) and not all(line.startswith("#") for line in lines)


def _json_object(line: str) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(line, type=dict)
    except (ValueError, RecursionError):
        return None


def _all_keys(path: Path) -> list[str]:
    """A key such as `error` may first appear late in the file."""
    seen: dict[str, object] = {}
    decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])
    with open_text(path) as file:
        while block := file.read(1 << 18) + file.readline(MAX_LINE_CHARS):
            try:
                entries = decoder.decode_lines(block)
            except (ValueError, RecursionError):
                entries = [entry for line in block.split("\n") if (entry := _json_object(line))]
            seen |= dict.fromkeys(sorted(set().union(*entries) - seen.keys()) if len(seen) < 1000 else ())
    return list(seen)


def _parquet(path: Path, options: Options, db: Db) -> Source:
    try:
        names = list(db.columns(f"FROM read_parquet({literal_path(path)}, hive_partitioning = false)"))
    except duckdb.Error as error:
        raise BadInput(f"{path} is not a readable Parquet file: {str(error).splitlines()[0]}") from None
    if not (positions := match_columns(names, options.columns)):
        raise BadInput(f"{path} needs the columns sent_at and latency_ms. Name others with --map sent_at=THEIRS.")
    return _table(Table(path, "parquet", names, positions), options)


def _table(table: Table, options: Options) -> Source:
    if missing := [theirs for ours, theirs in options.columns.items() if ours not in table.positions]:
        raise BadInput(f"--map: {table.path} has no column '{missing[0]}'. It has: {', '.join(table.names[:40])}.")

    def stage_it(db: Db, account: Account, last_line_open: bool) -> None:
        stage_table(db, table, account, options, last_line_open and table.form != "parquet")

    return Source(table.path, f"request table ({table.form})", stage_it)


def _stage_lines(path: Path, parse: LineParser, options: Options, db: Db, account: Account, last_open: bool) -> None:
    stage(db, _parsed(numbered_lines(path), parse, account, last_open), account, options)


def _stage_event_rows(
    path: Path, header: tables.Header, options: Options, db: Db, account: Account, last_open: bool
) -> None:
    parse = functools.partial(events.parse_csv_row, header, times=options.times)
    stage(db, _parsed(tables.cells(path, header), parse, account, last_open), account, options)


def _parsed(
    rows: Iterator[tuple[int, T]], parse: Callable[[T], Imported | None], account: Account, last_line_open: bool
) -> Iterator[Imported]:
    failed: tuple[int, Exception] | None = None  # held back a row, since the last may be merely torn
    record = None
    for number, row in rows:
        if failed:
            account.reject(*failed)
        try:
            failed, record = None, parse(row)
        except (ValueError, RecursionError, OverflowError) as error:
            failed, record = (number, error), None
        if record:
            yield record
        account.passed_over += not (record or failed)
    if failed and last_line_open and not isinstance(failed[1], AmbiguousDate):
        account.torn_last_line = True
    elif failed:
        account.reject(*failed)
    if last_line_open and isinstance(record, Request):
        account.last_request_id = record.request_id
