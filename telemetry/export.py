"""A run's rows as files that other tools read."""

import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
from hdrh.histogram import HdrHistogram

from telemetry.errors import BadInput, CannotMeasure
from telemetry.figures.scope import Scope
from telemetry.sql import TIMED, quote, second_of
from telemetry.store.archive import write_archive
from telemetry.store.db import Db

FORMATS = {
    ".csv": "csv",
    ".parquet": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".hlog": "hlog",
    ".tgrun": "run",
}
# A spreadsheet runs a cell that starts with one of these. A leading quote mark disarms it; `import` takes it off.
# The text NULL gets one too, or it would be read back as no value.
FORMULA_START = r"'*(?:[=+\-@\t\r]|NULL$)"
_HLOG_MAX_US = 86_400 * 10**6


def export(db: Db, scope: Scope, form: str, output: Path | None) -> None:
    """Write to `output`, or to standard output."""
    try:
        with _draft(output) as draft:
            if form == "hlog":
                draft.write_text("".join(_hlog_lines(db, scope)))
            elif form == "run":
                write_archive(db, scope.run_ids, draft)
            else:
                options = {"csv": "csv, HEADER", "jsonl": "json", "parquet": "parquet, COMPRESSION zstd"}[form]
                columns = ", ".join(_column(name, kind, form) for name, kind in db.columns("requests").items())
                rows = f"SELECT {columns} FROM (FROM {scope.requests} ORDER BY sent_at, request_id)"
                db.execute(f"COPY ({rows}) TO {quote(draft)} (FORMAT {options})")
    except BrokenPipeError:
        raise
    except (OSError, duckdb.IOException) as error:
        raise CannotMeasure(f"Cannot write {output or 'the export'}: {error}") from None


def _column(name: str, kind: str, form: str) -> str:
    if kind.startswith("TIMESTAMP") and form != "parquet":
        return f"strftime({name}, '%Y-%m-%dT%H:%M:%S.%f+00:00') AS {name}"
    if kind == "VARCHAR" and form == "csv":
        return f"if(regexp_matches({name}, {quote('^' + FORMULA_START)}), '''' || {name}, {name}) AS {name}"
    return name


@contextmanager
def _draft(output: Path | None) -> Iterator[Path]:
    """Gives a temporary path to write, so that a failed export leaves an earlier file of the same name whole.

    It then replaces a regular file. To a pipe, a device or standard output it is copied.
    """
    if output is not None and (not output.parent.is_dir() or output.is_dir()):
        raise BadInput(f"--output: cannot write {output}. Name a file in a folder that exists.")
    is_regular_file = output is not None and (output.is_file() or not output.exists())
    with tempfile.TemporaryDirectory(dir=output.parent if output and is_regular_file else None) as folder:
        draft = Path(folder).absolute() / "export"
        yield draft
        if output and is_regular_file:
            draft.replace(output)
            return
        with draft.open("rb") as source, output.open("wb") if output else os.fdopen(os.dup(1), "wb") as sink:
            sys.stdout.flush()
            shutil.copyfileobj(source, sink)


def _hlog_lines(db: Db, scope: Scope) -> Iterator[str]:
    """One histogram of ok latencies for each second, in microseconds."""
    cursor = db.connection.execute(
        f"""SELECT {second_of("sent_at")} AS second, round(latency_ms * 1000)::BIGINT FROM {scope.requests}
            WHERE {TIMED} AND latency_ms IS NOT NULL ORDER BY second"""
    )
    yield "#[Histogram log format version 1.2]\n#[Latency of ok requests in microseconds; Interval_Max in ms]\n"
    start = None
    for second, rows in itertools.groupby(iter(cursor.fetchone, None), key=lambda row: row[0]):
        if start is None:
            start = second
            yield f"#[StartTime: {start}.000 (seconds since epoch)]\n#[BaseTime: {start}.000 (seconds since epoch)]\n"
            yield '"StartTimestamp","Interval_Length","Interval_Max","Interval_Compressed_Histogram"\n'
        values_us = [value for _, value in rows]
        # Sized to fit: a value out of range would be dropped without a word.
        histogram = HdrHistogram(1, max(_HLOG_MAX_US, *values_us), 3)
        for value in values_us:
            histogram.record_value(value)
        encoded = histogram.encode().decode()
        yield f"{second - start}.000,1.000,{max(values_us) / 1000:.3f},{encoded}\n"
