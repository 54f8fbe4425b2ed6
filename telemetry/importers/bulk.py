"""Reads an access log's usual lines inside DuckDB, which is much faster than parsing each in Python.

For each block of the file, one query splits it into lines, takes off their envelope, and makes an entry of each with
the format's `Bulk` SQL. The entries that the SQL is not sure of are deleted again, and their lines go to the format's
parser, which adds its own entries to the same table before the block is staged.
"""

from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import msgspec

from telemetry.files.text import stripped, text_blocks
from telemetry.importers.access_log import LONGEST_REQUEST_S, AccessEntry
from telemetry.importers.access_rows import ENTRIES, ENTRY_COLUMNS, HELD_TEXT, AccessRows, hold_text
from telemetry.importers.envelopes import COLOUR, Envelope
from telemetry.importers.log_format import Bulk, LogFile
from telemetry.importers.staging import LARGEST_STATUS
from telemetry.sql import quote
from telemetry.store.db import Db

_DEFAULTS = {field.name: field.default for field in msgspec.structs.fields(AccessEntry) if not field.required}
# Any other entry goes to the parser, which rejects it or makes an event of it.
_IS_PLAIN = f"""ended_s BETWEEN 1e9 AND 4e9 AND status BETWEEN 0 AND {LARGEST_STATUS}
    AND coalesce(duration_s >= 0 AND duration_s < {LONGEST_REQUEST_S}, true) AND NOT starts_with(path, '/metrics')"""


def _block_sql(bulk: Bulk, envelope: Envelope) -> str:
    values = {name: "NULL" if value is None else quote(value) for name, value in _DEFAULTS.items()} | bulk.entry
    columns = ", ".join(f"({values[name]})::{kind} AS {name}" for name, kind in ENTRY_COLUMNS.items() if name != "line")
    raw = f"""SELECT $1 + generate_subscripts(lines, 1) AS line, unnest(lines) AS raw
        FROM (SELECT string_split(text, chr(10)) AS lines FROM {HELD_TEXT})"""
    uncoloured = f"if(contains(raw, chr(27)), regexp_replace(raw, {quote(COLOUR.pattern)}, '', 'g'), raw)"
    unwrapped = f"SELECT line, {envelope.sql} FROM (SELECT line, {uncoloured} AS raw FROM ({raw}))"
    is_clean = "ascii(text) > 32 AND NOT ends_with(text, ' ') AND NOT contains(text, chr(27))"
    entries = f"""SELECT '' AS run_id, line, origin, {columns},
        {bulk.offset_s} AS offset_s, {bulk.assumes_zone} AS assumes_zone,
        {is_clean} AND {bulk.is_usual} AS is_usual FROM (SELECT *, {bulk.fields} AS f FROM ({unwrapped}))"""
    return f"SELECT * REPLACE (coalesce(is_usual AND {_IS_PLAIN}, false) AS is_usual) FROM ({entries})"


def lines_left(
    db: Db, path: Path, bulk: Bulk, envelope: Envelope, first_line: int, file: LogFile, rows: AccessRows
) -> Iterator[tuple[int, str]]:
    """Stages the usual lines, and yields the others, numbered and stripped.

    `first_line` is always yielded, since reading it in Python makes the format's parser and gives its warnings.
    """
    create = f"CREATE OR REPLACE TEMP TABLE {ENTRIES} AS {_block_sql(bulk, envelope)}"
    rows.is_in_a_block = True
    for before, block in text_blocks(path):
        rows.stage()  # the last block's, now that Python has added its own
        hold_text(db, block)
        db.execute(create, before)
        lines = block.split("\n")
        left = _left_for_python(db, envelope, before + 1, before + len(lines), first_line)
        db.execute(f"DELETE FROM {ENTRIES} WHERE line IN (SELECT unnest(?::JSON::BIGINT[]))", str(left))
        _note_zones(db, file)
        yield from ((number, text) for number in left if (text := stripped(lines[number - before - 1])))


def _note_zones(db: Db, file: LogFile) -> None:
    """Tells the file's `TimeReader` what it would have learned of zones by reading the block's entries itself."""
    times = file.options.times
    for offset_s, assumes_zone, first_s, last_s in db.tuples(
        f"""SELECT offset_s, assumes_zone, min(ended_s), max(ended_s) FROM {ENTRIES}
            GROUP BY offset_s, assumes_zone, floor(ended_s / 86400) ORDER BY 3"""
    ):
        times.assumed_zone |= assumes_zone
        if offset_s is not None and not file.options.zone_given:
            for at_s in (first_s, last_s):
                times.learn_zone(at_s, timedelta(seconds=offset_s))


def _left_for_python(db: Db, envelope: Envelope, first: int, last: int, first_line: int) -> list[int]:
    """The numbers of the unusual lines, and of the block's last line, which may be torn.

    An envelope that joins the pieces of a line, or that dates a boot, also needs the lines on each side of those.
    """
    left = {first_line, last, *db.arrays(f"SELECT line FROM {ENTRIES} WHERE NOT is_usual")["line"].tolist()}
    if envelope.needs_earlier_lines:
        changes = f"SELECT line FROM {ENTRIES} QUALIFY origin IS DISTINCT FROM lag(origin) OVER (ORDER BY line)"
        left |= {first, *db.arrays(changes)["line"].tolist()}
        left |= {number + step for number in left for step in (-1, 1)}
    return sorted(number for number in left if first <= number <= last)
