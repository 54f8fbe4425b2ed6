"""A user's own SQL: one statement, which can read the store and nothing else."""

import math
from datetime import date, time
from decimal import Decimal
from typing import Any

import duckdb

from telemetry.errors import BadInput
from telemetry.store.db import Db, SqlRow

MAX_ROWS = 1_000_000


def read_only_query(db: Db, sql: str) -> tuple[list[str], list[SqlRow]]:
    """Column names and rows of JSON-ready values. Leaves the connection locked down."""
    db.execute("SET enable_external_access = false; SET lock_configuration = true")
    try:
        statements = db.connection.extract_statements(sql)
        if len(statements) != 1 or statements[0].type.name not in ("SELECT", "EXPLAIN"):
            raise BadInput("sql is read-only: give one SELECT, DESCRIBE or SUMMARIZE statement.")
        cursor = db.connection.execute(sql)
        names: list[str] = []
        for name, *_ in cursor.description:
            names.append(f"{name}_{len(names) + 1}" if name in names else name)
        rows = cursor.fetchmany(MAX_ROWS + 1)
    except (duckdb.ProgrammingError, duckdb.DataError, duckdb.PermissionException, duckdb.NotSupportedError) as error:
        raise BadInput(f"The query failed. {error}") from None
    except duckdb.OutOfMemoryException:
        raise BadInput("The query needs too much memory. Narrow it with WHERE or LIMIT.") from None
    if len(rows) > MAX_ROWS:
        raise BadInput(f"The result has over {MAX_ROWS:,} rows. Add a LIMIT, or use 'tidegauge export'.")
    return names, [dict(zip(names, map(_plain, row), strict=True)) for row in rows]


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
