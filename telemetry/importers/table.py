"""Request tables in CSV, JSON Lines or Parquet, made into requests.

DuckDB types every cell, and decides what is in range. Python only respells those that DuckDB could not read:

1. DuckDB reads the file as text, and types each cell that has a plain spelling. A row with any other cell keeps its
   text in the column `odd`.
2. Python respells the odd rows, and DuckDB types them again by the same SQL, into a table of mended rows.
3. A row that still has no type is bad. DuckDB knows no line numbers, so Python then rewrites the file with them
   (`table_cells.py`), and the steps start again.
4. A view joins the plain and the mended rows as requests, and works out the ids and outcomes that they lack.
"""

import re

import duckdb
import msgspec

from telemetry.errors import AmbiguousDate, BadInput
from telemetry.export import FORMULA_START
from telemetry.files import tables
from telemetry.files.times import EARLIEST_S, LATEST_S
from telemetry.importers.sql_times import ISO_LOCAL, in_zone
from telemetry.importers.staging import BATCH_ROWS, LARGEST_STATUS, LARGEST_VALUE, ImportTally, Options
from telemetry.importers.table_cells import (
    NeedsRewriting,
    Table,
    TableForm,
    cells_as_written,
    cells_rewritten,
    check_row_count,
)
from telemetry.importers.table_outcomes import outcome_sql
from telemetry.importers.table_rows import (
    COLUMNS,
    FRACTIONAL,
    IN_SECONDS,
    TIMES,
    WHOLE,
    respelled,
)
from telemetry.records import Outcome
from telemetry.sql import quote
from telemetry.store.db import Db
from telemetry.store.personal import hide_visitor, rewrite

_TELLS_OF_FAILURE = re.compile(
    r"status|err(or|s?\b|_)|fail|succe|exception|outcome|result|state|code|timed?_?out|(\b|_)ok\b", re.IGNORECASE
)


def stage_table(db: Db, table: Table, tally: ImportTally, options: Options, last_line_open: bool) -> None:
    """Call it outside a transaction, since its first attempt may fail."""
    try:
        _type_cells(db, table, cells_as_written(table), options, tally, numbered=table.form == TableForm.PARQUET)
        check_row_count(db, table, tally)
    except (duckdb.InvalidInputException, duckdb.ConversionException, duckdb.IOException, NeedsRewriting) as error:
        if table.form == TableForm.PARQUET:
            raise BadInput(f"{table.path} is not a readable Parquet file: {str(error).splitlines()[0]}") from None
        options.progress(f"{table.path.name}: checking each row")
        with cells_rewritten(table, tally, last_line_open) as (source, torn_line):
            _type_cells(db, table, source, options, tally, numbered=True, torn_line=torn_line)
    staged, cells = tally.staged("requests"), tally.staged("cells")
    _hide_people(db, table, cells, options)
    written = table.written_names
    tally.used_columns = {written[at]: ours for ours, at in sorted(table.positions.items(), key=lambda it: it[1])}
    used = set(map(tables.plain_name, tally.used_columns))
    tally.ignored_columns = [name for name in written if name and tables.plain_name(name) not in used]
    db.execute(f"DROP TABLE {staged}; CREATE TEMP VIEW {staged} AS {_requests_sql(db, table, tally)}")
    if "outcome" not in table.positions:
        tally.warnings += [
            f"the ignored column '{name}' looks like a status or an error, so failures may count as ok. If it is one, "
            f"name it with --map status={name} (HTTP codes or words), succeeded=, failed= or error=."
            for name in tally.ignored_columns
            if _TELLS_OF_FAILURE.search(name)
        ]
    tally.ids_are_unique = "request_id" not in table.positions
    tally.rows = db.value(f"SELECT count(*) FROM {staged}")
    if last_line_open and not tally.torn_last_line:
        tally.last_request_id = db.value(f"SELECT request_id FROM {staged} WHERE n = (SELECT max(rowid) FROM {cells})")


def _hide_people(db: Db, table: Table, cells: str, options: Options) -> None:
    if "client" in table.positions:
        rewrite(db, cells, "client", "true", options.pseudonyms.name)
    if "visitor" in table.positions:
        rewrite(
            db, cells, "visitor", "true", lambda name: hide_visitor(options.pseudonyms, name, options.keep_addresses)
        )


def _refuse_unclear_points(db: Db, table: Table, source: str) -> None:
    """Where commas do not part the cells, a comma may be the decimal mark, and 1.251 may be a thousand and more."""
    columns = [name for name in table.positions if name in FRACTIONAL]
    if not columns or not table.header or table.header.delimiter == ",":
        return
    is_grouped = f"regexp_full_match(text, '{tables.GROUPED}')"
    unclear, is_in_ms, has_comma, has_fraction, has_whole = db.values(
        f"""SELECT min(text) FILTER ({is_grouped}), bool_or({is_grouped} AND ends_with(name, '_ms')),
                bool_or(contains(text, ',') AND NOT regexp_matches(text, ',.*\\.')),
                bool_or(NOT {is_grouped} AND regexp_full_match(text, '[\\d,]*\\.\\d+|\\d{{4,}}')),
                bool_or(regexp_full_match(text, '\\d+'))
            FROM (SELECT name, trim(cell) AS text FROM ({source}) UNPIVOT (cell FOR name IN ({", ".join(columns)})))"""
    )
    may_be_whole_ms = is_in_ms and not has_fraction and (has_whole or table.decimal_comma)
    if unclear and (has_comma or may_be_whole_ms):
        raise BadInput(
            f"{table.path}: '{unclear}' could be a fraction or thousands. Save it without thousands marks, "
            "and with commas between the cells if its points are decimal."
        )


def _typed(name: str, decimal_comma: bool, options: Options) -> str | None:
    """SQL for a cell in a plain spelling, giving NULL for any other. None for a text column."""
    if name in TIMES:
        local = in_zone(f"try_cast({name} AS TIMESTAMP)", options.times)
        return f"""CASE
            WHEN regexp_full_match({name}, '{ISO_LOCAL}(Z|[+-]\\d\\d(:?\\d\\d)?)') THEN try_cast({name} AS TIMESTAMPTZ)
            WHEN regexp_full_match({name}, '{ISO_LOCAL}') THEN {local}
            WHEN regexp_full_match({name}, '1\\d{{9}}(\\.\\d+)?') THEN to_timestamp({name}::DOUBLE)
            WHEN regexp_full_match({name}, '1\\d{{12}}(\\.\\d+)?') THEN to_timestamp({name}::DOUBLE / 1000) END"""
    if name in WHOLE or name in FRACTIONAL:
        number = f"try_cast({name} AS DOUBLE)"
        largest = LARGEST_STATUS if name == "http_status" else LARGEST_VALUE
        is_plain = f"{number} BETWEEN 0 AND {largest}"
        if name in WHOLE:
            is_plain += f" AND {number} % 1 = 0"
        if decimal_comma:
            is_plain += f" AND NOT regexp_full_match({name}, '{tables.GROUPED}')"
        value = f"if({is_plain}, {number}, NULL)"
        return f"{value}::BIGINT" if name in WHOLE else value
    if name == "outcome":
        return f"try_cast(outcome AS ENUM({', '.join(map(quote, Outcome))}))"
    return f"try_cast({name} AS BOOLEAN)" if name == "tokens_estimated" else None


def _text(name: str, table: Table) -> str:
    """SQL for a text cell. In CSV it takes off the apostrophe that our export puts before a would-be formula."""
    if table.form != TableForm.CSV:
        return f"nullif({name}, '')"
    trimmed = name if name in ("prompt", "reply", "error") else f"trim({name})"
    unescaped = f"regexp_replace({name}, {quote(f'^{chr(39)}({FORMULA_START})')}, '\\1')"
    is_null = f"{trimmed} IN ('', 'NULL', '\\N')"
    return f"CASE WHEN {is_null} THEN NULL WHEN {name}[1] = '''' THEN {unescaped} ELSE {trimmed} END"


def _typed_rows(table: Table, source: str, decimal_comma: bool, options: Options) -> tuple[list[str], str]:
    """The names of the columns that are not text, and SQL for the rows.

    Each row gains those columns' typed values as `_NAME`, and `untyped`, which names its first cell that has no type.
    """
    typed = {name: sql for name in table.positions if (sql := _typed(name, decimal_comma, options))}
    lacks = {name: f"_{name} IS NULL AND {name} != ''" for name in typed}
    lacks["sent_at"] = f"coalesce(epoch(_sent_at) NOT BETWEEN {EARLIEST_S} AND {LATEST_S}, true)"
    untyped = f"CASE {' '.join(f'WHEN {sql} THEN {quote(name)}' for name, sql in lacks.items())} END"
    values = ", ".join(f"{sql} AS _{name}" for name, sql in typed.items())
    return list(typed), f"(SELECT *, {untyped} AS untyped FROM (SELECT *, {values} FROM ({source})))"


def _type_cells(
    db: Db,
    table: Table,
    source: str,
    options: Options,
    tally: ImportTally,
    numbered: bool,
    torn_line: int | None = None,
) -> None:
    raw, mended = tally.staged("cells"), tally.staged("mended")
    _refuse_unclear_points(db, table, source)
    typed, rows = _typed_rows(table, source, table.decimal_comma, options)
    texts = "".join(f", {_text(name, table)} AS {name}" for name in table.positions if name not in typed)
    db.execute(
        f"""CREATE OR REPLACE TEMP TABLE {raw} AS
            SELECT {", ".join(f"_{name} AS {name}" for name in typed)} {texts}, contains(sent_at, ':') AND NOT
                (sent_at[-1] = 'Z' OR contains(sent_at[17:], '+') OR contains(sent_at[17:], '-')) AS zoneless,
                if(untyped NOT NULL, to_json([line::VARCHAR, {", ".join(typed)}])::VARCHAR, NULL) AS odd
            FROM {rows}"""
    )
    options.times.assumed_zone |= bool(db.value(f"SELECT bool_or(zoneless) FROM {raw} WHERE odd IS NULL"))
    db.execute(f"CREATE OR REPLACE TEMP TABLE {mended} AS SELECT 0::BIGINT AS n, {', '.join(typed)} FROM {raw} LIMIT 0")
    after = -1
    while odd := db.tuples(f"SELECT rowid, odd FROM {raw} WHERE odd NOT NULL AND rowid > {after} LIMIT {BATCH_ROWS}"):
        after = odd[-1][0]
        line_of, odd_rows = {}, {}
        for n, written in odd:
            line_of[n], *cells = msgspec.json.decode(written)
            odd_rows[n] = dict(zip(typed, cells, strict=True))
        errors = _mend(db, table, odd_rows, mended, options)
        if errors and not numbered:
            raise NeedsRewriting
        tally.rows = max(tally.rows, db.value(f"SELECT count(*) FROM {raw} WHERE odd IS NULL"))
        for n, error in sorted(errors.items()):
            line = int(line_of[n] or n + 1)  # Parquet has no lines, so its rows are numbered
            if line == torn_line and not isinstance(error, AmbiguousDate):
                tally.torn_last_line = True
            else:
                tally.reject(line, error)
        options.progress(f"{table.path.name}: {after:,} rows")


def _mend(
    db: Db, table: Table, rows: dict[int, dict[str, str | None]], mended: str, options: Options
) -> dict[int, ValueError]:
    """Types the rows again, respelled. Returns why each of the rest is bad."""
    errors, plain = {}, []
    for n, cells in rows.items():
        try:
            own = {name: respelled(name, cell, options.times, table.decimal_comma) for name, cell in cells.items()}
            plain.append({"n": n, **own})
        except ValueError as error:
            errors[n] = error
    typed, retyped = _typed_rows(table, "FROM _respelled", False, options)
    shape = ", ".join(f"{name} VARCHAR" for name in ("run_id", *typed))
    db.execute(f"CREATE OR REPLACE TEMP TABLE _respelled (n BIGINT, {shape})")
    db.insert("_respelled", "", plain)
    db.execute(f"INSERT INTO {mended} SELECT n, _{', _'.join(typed)} FROM {retyped} WHERE untyped IS NULL")
    for n, name in db.tuples(f"SELECT n, untyped FROM {retyped} WHERE untyped NOT NULL"):
        text = (rows[n][name] or "").strip()[:40]
        why = "neither true nor false" if name == "tokens_estimated" else "out of range"
        errors[n] = ValueError(f"{name} '{text}' is {why}" if text else f"{name} is empty")
    return errors


def _requests_sql(db: Db, table: Table, tally: ImportTally) -> str:
    have, raw, mended = table.positions, tally.staged("cells"), tally.staged("mended")
    typed = [name for name in db.columns(mended) if name != "n"]
    rows = f"""SELECT rowid AS n, * FROM {raw} WHERE odd IS NULL UNION ALL
        SELECT n, c.* REPLACE ({", ".join(f"m.{name} AS {name}" for name in typed)}) FROM {mended} m
            JOIN {raw} c ON c.rowid = n"""
    values = {name: name if name in have else "NULL" for name in COLUMNS}
    values |= {ours: f"round({name} * 1000, 3)" for name, ours in IN_SECONDS.items() if name in have}
    if "ended_at" in have and values["latency_ms"] == "NULL":
        values["latency_ms"] = "if(ended_at >= sent_at, (epoch_us(ended_at) - epoch_us(sent_at)) / 1000, NULL)"
    # Without an id, a row is known again by its place and what it holds.
    marks = [name for name in ("visitor", "backend", "session_id") if name in have]
    parts = ("n", "epoch_us(sent_at)", f"round({values['latency_ms']} * 1000)::BIGINT", *marks)
    made_id = f"concat_ws('-', {', '.join(parts)})"
    values["request_id"] = f"coalesce({values['request_id']}, {made_id})"
    values["kind"] = f"coalesce({values['kind']}, 'request')"
    written = {ours: table.written_names[position] for ours, position in have.items()}
    values["outcome"], values["http_status"] = outcome_sql(db, f"({rows})", written, tally)
    kinds = db.columns("requests")
    return f"SELECT n, {', '.join(f'({sql})::{kinds[name]} AS {name}' for name, sql in values.items())} FROM ({rows})"
