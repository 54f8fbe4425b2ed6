"""One file that carries a whole run to another store: a zip with a Parquet file for each table.

It holds rows and nothing that can be run, which a DuckDB file cannot promise. A file from an earlier version is
put into a scratch store of that version and migrated there, so it needs no reader of its own.
"""

import re
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import duckdb
import msgspec

from telemetry.errors import BadInput
from telemetry.records import Outcome, ResultKind, Run, RunStatus
from telemetry.sql import is_one_of, quote
from telemetry.store.access import list_runs
from telemetry.store.db import CONFIG, Db
from telemetry.store.migration import make_tables, migrate
from telemetry.store.schema import MIGRATIONS, RUN_TABLES

_MANIFEST = "tidegauge-run.json"
_TABLES = tuple(table for table in RUN_TABLES if table != "open_requests")
_NAMES = "client_names"


class _Manifest(msgspec.Struct):
    schema_version: int
    run_id: str
    continues: list[str] = []  # the earlier runs of a recording's history

    @property
    def run_ids(self) -> list[str]:
        return [self.run_id, *self.continues]


def write_archive(db: Db, run_ids: Sequence[str], path: Path) -> None:
    """A night's figures stay behind: they are the history of this store's nightly."""
    own = is_one_of("run_id", run_ids)
    rows = {table: f"FROM {table} WHERE {own}" for table in _TABLES}
    rows["results"] += f" AND kind != {quote(ResultKind.NIGHT)}"
    rows[_NAMES] = f"FROM {_NAMES} WHERE client IN (SELECT unnest([client, visitor]) FROM requests WHERE {own})"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(_MANIFEST, msgspec.json.encode(_Manifest(len(MIGRATIONS), run_ids[0], list(run_ids[1:]))))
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


def load_archive(db: Db, path: Path, store: Path) -> tuple[list[Run], int]:
    """The runs, newest first, and how many rows were added: none if it has them. Call it within a transaction."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            manifest, added = _load(db, path, store, Path(folder))
        own = is_one_of("run_id", manifest.run_ids)
        if added and db.exists(f"FROM requests WHERE {own} AND NOT {is_one_of('outcome', Outcome)}"):
            raise ValueError("a request has an unknown outcome")
        if len(runs := list_runs(db, own)) != len(manifest.run_ids):
            raise ValueError("it lacks its run")
    except (
        zipfile.BadZipFile,
        KeyError,
        ValueError,
        duckdb.DataError,
        duckdb.ProgrammingError,
        duckdb.IntegrityError,
    ) as error:
        raise BadInput(f"{path} is damaged ({str(error).splitlines()[0][:200]}). Export the run again.") from None
    return runs, added


def _load(db: Db, path: Path, store: Path, folder: Path) -> tuple[_Manifest, int]:
    with zipfile.ZipFile(path) as archive:
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
            raise ValueError("it was zipped again")
        manifest = msgspec.json.decode(archive.read(_MANIFEST), type=_Manifest)
        if manifest.schema_version > len(MIGRATIONS):
            raise BadInput(f"{path} is from a newer tidegauge. Upgrade tidegauge to read it.")
        if not all(re.fullmatch(r"[\w-]{1,64}", run_id) for run_id in manifest.run_ids):
            raise ValueError("its run has no proper id")
        if not (new := [run_id for run_id in manifest.run_ids if not list_runs(db, "run_id = ?", run_id)]):
            return manifest, 0
        if manifest.schema_version == len(MIGRATIONS):
            return manifest, _load_tables(db, archive, folder, new)
        with duckdb.connect(str(folder / "scratch.duckdb"), config=CONFIG) as connection:
            make_tables(scratch := Db(connection), manifest.schema_version)
            _load_tables(scratch, archive, folder, new)
            migrate(scratch, manifest.schema_version, store)
            write_archive(scratch, manifest.run_ids, folder / "migrated.tgrun")
    return _load(db, folder / "migrated.tgrun", store, folder)


def _load_tables(db: Db, archive: zipfile.ZipFile, folder: Path, run_ids: Sequence[str]) -> int:
    own, added = is_one_of("run_id", run_ids), 0
    tables = {name for (name,) in db.tuples("SHOW TABLES")}  # an earlier version has fewer
    for table in (table for table in (*_TABLES, _NAMES) if table in tables):
        part = folder / f"{table}.parquet"
        with archive.open(part.name) as source, part.open("wb") as sink:
            shutil.copyfileobj(source, sink)
        is_wanted = f"client NOT IN (SELECT client FROM {_NAMES})" if table == _NAMES else own
        rows = f"FROM read_parquet({quote(part)}, hive_partitioning = false) WHERE {is_wanted}"
        added += int(db.value(f"SELECT count(*) {rows}"))
        db.execute(f"INSERT INTO {table} BY NAME {rows}")
    # It was exported while it ran, and will get no more rows here.
    db.execute(f"UPDATE runs SET status = ? WHERE {own} AND status = ?", RunStatus.STOPPED, RunStatus.RUNNING)
    return added
