"""A user's own SQL: one statement, which can read the store and nothing else."""

import math
import re
from datetime import date, time
from decimal import Decimal
from typing import Any

import duckdb
import msgspec

from telemetry.errors import BadInput
from telemetry.store.db import Db, SqlRow

# The limits of a result, which is held in memory.
MAX_ROWS = 1_000_000
MAX_BYTES = 256 << 20
_MAX_SIZE = f"{MAX_BYTES >> 20} MiB"


def read_only_query(db: Db, sql: str) -> tuple[list[str], list[SqlRow]]:
    """Column names and rows of JSON-ready values. Leaves the connection locked down."""
    db.execute("SET enable_external_access = false; SET lock_configuration = true")
    try:
        statements = db.connection.extract_statements(sql)
        if len(statements) != 1 or statements[0].type.name not in ("SELECT", "EXPLAIN"):
            raise BadInput("sql is read-only: give one SELECT, DESCRIBE or SUMMARIZE statement.")
        if statements[0].type.name == "SELECT":
            planned = db.connection.sql(sql)
            cursor = db.connection.execute(f"SELECT *, {_size_check(planned)} FROM query(?)", [sql])
            written = planned.columns
        else:
            cursor = db.connection.execute(sql)
            written = [name for name, *_ in cursor.description]
        names = _distinct(written)
        return names, _rows(cursor, names)
    except duckdb.OutOfMemoryException:
        raise BadInput("The query needs too much memory. Narrow it with WHERE or LIMIT.") from None
    except (OverflowError, ValueError) as error:
        raise BadInput(f"A value in the result cannot be shown ({error}). Cast it to VARCHAR.") from None
    except duckdb.Error as error:
        if re.search("corrupt|checksum", str(error), re.IGNORECASE) and isinstance(error, duckdb.IOException):
            raise  # only then is it the store's fault, and not the query's
        raise BadInput(f"The query failed. {error}") from None


def _distinct(written: list[str]) -> list[str]:
    """A row is keyed by its columns' names, so a name that repeats gets its column's number added."""
    names: list[str] = []
    for number, name in enumerate(written, 1):
        unused = name
        while unused in names:
            unused += f"_{number}"
        names.append(unused)
    return names


def _size_check(result: duckdb.DuckDBPyRelation) -> str:
    """A column that fails for a row too large, which Python would take minutes and gigabytes to build."""
    checks = []
    for place, kind in enumerate(result.types, 1):
        if kind.id == "list":  # counted first, since writing it out is slow too
            checks.append(f"WHEN len(#{place}) > {MAX_ROWS} THEN error('A list has over {MAX_ROWS:,} items')")
        if kind.id in ("varchar", "blob", "list", "array", "struct", "map"):
            checks.append(f"WHEN strlen(#{place}::VARCHAR) > {MAX_BYTES} THEN error('A value has over {_MAX_SIZE}')")
    return f"CASE {' '.join(checks)} END" if checks else "NULL"


def _rows(cursor: duckdb.DuckDBPyConnection, names: list[str]) -> list[SqlRow]:
    """One at a time, so that a result past a limit is never held whole."""
    rows: list[SqlRow] = []
    size = 0
    while row := cursor.fetchone():
        values = list(map(_plain, row[: len(names)]))
        size += len(msgspec.json.encode(values))
        if len(rows) == MAX_ROWS or size > MAX_BYTES:
            limit = _MAX_SIZE if size > MAX_BYTES else f"{MAX_ROWS:,} rows"
            raise BadInput(f"The result has over {limit}. Add a LIMIT, or use 'tidegauge export'.")
        rows.append(dict(zip(names, values, strict=True)))
    return rows


def _plain(value: Any) -> Any:
    match value:
        case None | bool() | int() | str():
            return value
        case float() | Decimal():
            return float(value) if math.isfinite(value) else None
        case date() | time():
            return value.isoformat()
        case list() | tuple():
            return [_plain(item) for item in value]
        case dict():
            return {str(key): _plain(item) for key, item in value.items()}
    return str(value)
