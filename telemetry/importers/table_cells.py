"""A request table's cells, as text that DuckDB can query.

DuckDB reads a clean file in bulk. A file that it cannot split, or that has bad rows to point at, is first rewritten by
Python as clean CSV with line numbers.
"""

import contextlib
import csv
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import msgspec

from telemetry.files import tables
from telemetry.files.text import GZIP_MAGIC, MAX_LINE_BYTES, numbered_lines, open_bytes
from telemetry.importers.staging import ImportTally
from telemetry.importers.table_rows import FRACTIONAL
from telemetry.sql import quote
from telemetry.store.db import Db


class TableForm(StrEnum):
    CSV = "csv"
    JSONL = "jsonl"
    PARQUET = "parquet"


@dataclass
class Table:
    path: Path
    form: TableForm
    names: list[str]
    positions: dict[str, int]
    header: tables.Header | None = None

    @property
    def written_names(self) -> list[str]:
        return self.header.written if self.header else self.names

    @property
    def decimal_comma(self) -> bool:
        return self.header is not None and self.header.delimiter == ";"


class NeedsRewriting(Exception):
    """DuckDB cannot be trusted with the file as it is written."""


def literal_path(path: Path) -> str:
    """DuckDB takes a path as a glob."""
    return quote(re.sub(r"([*?\[])", r"[\1]", str(path.absolute())))


def cells_as_written(table: Table) -> str:
    """The file's cells as text, under our names."""
    path = literal_path(table.path)
    quoted = ['"' + name.replace('"', '""') + '"' for name in table.names]
    with table.path.open("rb") as file:
        is_gzip = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
    zipped = "compression = 'gzip'" if is_gzip else "compression = 'none'"
    if table.header:
        with open_bytes(table.path) as file:
            head = file.read(1 << 16)
        has_quotes_and_a_title = table.header.line > 1 and b'"' in head
        has_space_before_a_quote = re.search(rb'[,;\t|] +"', head)
        if b"\0" in head or has_quotes_and_a_title or has_space_before_a_quote:
            raise NeedsRewriting
        quoted = [f"c{position}" for position in range(len(table.names))]
        source = _read_csv(
            path, quoted, f"delim = {quote(table.header.delimiter)}, skip = {table.header.line}, {zipped}"
        )
    elif table.form == TableForm.JSONL:
        if len(set(map(tables.plain_name, table.names))) < len(table.names):
            raise NeedsRewriting  # one key in two spellings
        shape = ", ".join(f"{quote(table.names[position])}: 'VARCHAR'" for position in table.positions.values())
        source = f"read_ndjson({path}, columns = {{{shape}}}, {zipped}, hive_partitioning = false)"
    else:
        source = f"read_parquet({path}, hive_partitioning = false)"
    cells = ", ".join(f"{quoted[position]}::VARCHAR AS {name}" for name, position in table.positions.items())
    return f"SELECT NULL::BIGINT AS line, {cells} FROM {source}"


def _read_csv(path: str, names: list[str], settings: str) -> str:
    shape = ", ".join(f"{name}: 'VARCHAR'" for name in names)
    return (
        f"read_csv({path}, auto_detect = false, header = false, columns = {{{shape}}}, quote = '\"', escape = '\"', "
        f"max_line_size = {MAX_LINE_BYTES}, buffer_size = {4 * MAX_LINE_BYTES}, hive_partitioning = false, {settings})"
    )


@contextlib.contextmanager
def cells_rewritten(table: Table, tally: ImportTally, last_line_open: bool) -> Iterator[tuple[str, int | None]]:
    """SQL for the cells with their line numbers, and the number of the last line if it has no newline."""
    with tempfile.NamedTemporaryFile("w", newline="", encoding="utf-8", errors="replace", suffix=".csv") as file:
        writer, line = csv.writer(file), 0
        unsplit: tuple[int, ValueError] | None = None  # rejected only once a row follows: the last may be torn
        for line, cells in _split(table):
            if unsplit:
                tally.reject(*unsplit)
            unsplit = (line, cells) if isinstance(cells, ValueError) else None
            if isinstance(cells, list):
                writer.writerow([line, *cells])
                tally.rows += 1
        tally.torn_last_line = bool(unsplit and last_line_open)
        if unsplit and not last_line_open:
            tally.reject(*unsplit)
        file.flush()
        source = _read_csv(literal_path(Path(file.name)), ["line", *table.positions], "delim = ','")
        yield f"SELECT * REPLACE (line::BIGINT AS line) FROM {source}", line if last_line_open else None


def _split(table: Table) -> Iterator[tuple[int, list[str] | ValueError]]:
    positions = list(table.positions.values())
    if header := table.header:
        width = len(header.names)
        # A row may leave off its last cells, so long as it has our first column and every timing.
        needed = max(positions[0], *(table.positions.get(name, 0) for name in FRACTIONAL)) + 1
        for line, cells in tables.cells(table.path, header):
            if any(cells[width:]) or len(cells) < needed:
                yield line, ValueError(f"{len(cells)} cells under {width} columns")
            else:
                yield line, [cells[position] if position < len(cells) else "" for position in positions]
        return
    wanted = [tables.plain_name(table.names[position]) for position in positions]
    for line, text in numbered_lines(table.path):
        try:
            entry = {tables.plain_name(key): value for key, value in msgspec.json.decode(text, type=dict).items()}
        except (ValueError, RecursionError) as error:
            yield line, ValueError(error)
        else:
            yield line, ["" if entry.get(name) is None else str(entry[name]) for name in wanted]


def check_row_count(db: Db, table: Table, tally: ImportTally) -> None:
    """DuckDB lets an unclosed quote take in the rows after it, so where rows are missing, Python counts them too."""
    if not table.header:
        return
    lines, has_quotes = 0, False
    with open_bytes(table.path) as file:
        while block := file.read(1 << 20):
            lines += max(block.count(b"\n"), block.count(b"\r"))
            has_quotes = has_quotes or b'"' in block
    rows = db.value(f"SELECT count(*) FROM {tally.staged('cells')}")
    may_lack_rows = has_quotes and rows != lines - table.header.line
    if may_lack_rows and rows != sum(1 for _ in tables.cells(table.path, table.header)):
        raise NeedsRewriting
