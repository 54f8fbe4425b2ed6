"""One file that carries a whole run to another store: a zip with a Parquet file for each table.

It holds rows and nothing that can be run, which a DuckDB file cannot promise. Rows are read by their columns' names,
so a file from an earlier version loads as long as migrations only add columns.
"""

import re
import shutil
import tempfile
import zipfile
from pathlib import Path

import duckdb
import msgspec

from telemetry.errors import BadInput
from telemetry.records import Outcome, ResultKind, Run, RunStatus
from telemetry.sql import is_one_of, quote
from telemetry.store.access import list_runs
from telemetry.store.db import Db
from telemetry.store.schema import MIGRATIONS, RUN_TABLES

_MANIFEST = "tidegauge-run.json"
_TABLES = tuple(table for table in RUN_TABLES if table != "open_requests")
_NAMES = "client_names"


class _Manifest(msgspec.Struct):
    schema_version: int
    run_id: str


def write_archive(db: Db, run_id: str, path: Path) -> None:
    """A night's figures stay behind: they are the history of this store's nightly."""
    own = f"run_id = {quote(run_id)}"
    rows = {table: f"FROM {table} WHERE {own}" for table in _TABLES}
    rows["results"] += f" AND kind != {quote(ResultKind.NIGHT)}"
    rows[_NAMES] = f"FROM {_NAMES} WHERE client IN (SELECT unnest([client, visitor]) FROM requests WHERE {own})"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(_MANIFEST, msgspec.json.encode(_Manifest(len(MIGRATIONS), run_id)))
        for table, query in rows.items():
            part = path.with_name(f"{table}.parquet")
            db.execute(f"COPY ({query}) TO {quote(part)} (FORMAT parquet, COMPRESSION zstd)")
            archive.write(part, part.name)
            part.unlink()


def is_archive(path: Path) -> bool:
    """By its first entry's name, so that one that was cut short is still known."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        opening = file.read(100)
    return opening.startswith(b"PK") and _MANIFEST.encode() in opening


def load_archive(db: Db, path: Path) -> tuple[Run, int]:
    """The run, and how many rows were added: none if the store has it already. Call it within a transaction."""
    try:
        with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as folder:
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                raise ValueError("it was zipped again")
            manifest = msgspec.json.decode(archive.read(_MANIFEST), type=_Manifest)
            if manifest.schema_version > len(MIGRATIONS):
                raise BadInput(f"{path} is from a newer tidegauge. Upgrade tidegauge to read it.")
            if not re.fullmatch(r"[\w-]{1,64}", run_id := manifest.run_id):
                raise ValueError("its run has no proper id")
            if had := list_runs(db, "run_id = ?", run_id):
                return had[0], 0
            added = sum(_load_table(db, archive, Path(folder), table, run_id) for table in (*_TABLES, _NAMES))
        if db.exists(f"FROM requests WHERE run_id = ? AND NOT {is_one_of('outcome', Outcome)}", run_id):
            raise ValueError("a request has an unknown outcome")
        # It was exported while it ran, and will get no more rows here.
        db.execute(
            "UPDATE runs SET status = ? WHERE run_id = ? AND status = ?", RunStatus.STOPPED, run_id, RunStatus.RUNNING
        )
        (run,) = list_runs(db, "run_id = ?", run_id)
    except (
        zipfile.BadZipFile,
        KeyError,
        ValueError,
        duckdb.DataError,
        duckdb.ProgrammingError,
        duckdb.IntegrityError,
    ) as error:
        raise BadInput(f"{path} is damaged ({str(error).splitlines()[0][:200]}). Export the run again.") from None
    return run, added


def _load_table(db: Db, archive: zipfile.ZipFile, folder: Path, table: str, run_id: str) -> int:
    part = folder / f"{table}.parquet"
    with archive.open(part.name) as source, part.open("wb") as sink:
        shutil.copyfileobj(source, sink)
    is_wanted = f"client NOT IN (SELECT client FROM {_NAMES})" if table == _NAMES else f"run_id = {quote(run_id)}"
    rows = f"FROM read_parquet({quote(part)}, hive_partitioning = false) WHERE {is_wanted}"
    count = int(db.value(f"SELECT count(*) {rows}"))
    db.execute(f"INSERT INTO {table} BY NAME {rows}")
    return count
