"""A connection to the store: opening it safely, querying it and inserting in bulk."""

import hashlib
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import msgspec

from telemetry.errors import BadInput, StoreUnavailable, TidegaugeError
from telemetry.privacy import salt_path
from telemetry.sql import quote
from telemetry.store.migration import make_tables, migrate_file
from telemetry.store.schema import MIGRATIONS
from telemetry.store.turns import LOCK_WAIT_S, in_turn

SqlRow = dict[str, Any]
T = TypeVar("T")

CONFIG: dict[str, Any] = {
    "storage_compatibility_version": "v1.0.0",  # so that DuckDB 1.x clients can open the file
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "memory_limit": "1400MiB",
}


class Db:
    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self.connection = connection
        self.unavailable: str | None = None  # why this is one run's journal and not the store
        self._answers: dict[str, list[Any]] = {}
        self._answering = threading.Lock()
        self._tables: set[str] = set()
        connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")

    def beside(self, read: Callable[..., T], *arguments: object) -> T:
        """Call `read` on a connection of its own, as another thread must."""
        with self.connection.cursor() as connection:
            other = Db(connection)
            other.unavailable, other._answers, other._answering = self.unavailable, self._answers, self._answering
            return read(other, *arguments)

    def execute(self, sql: str, *parameters: object) -> None:
        may_change_the_store = "TEMP TABLE" not in sql and not sql.startswith("DROP TABLE _")
        if may_change_the_store:
            self._answers.clear()
            self._tables.clear()
        self.connection.execute(sql, parameters)

    def remembered(self, sql: str) -> list[Any]:
        """The tuples of a costly query that many figures ask. They are kept until the store is changed."""
        with self._answering:
            if (rows := self._answers.get(sql)) is None:
                rows = self._answers[sql] = self.tuples(sql)
            return rows

    def remembered_table(self, sql: str) -> str:
        """Like `remembered`, but for other queries to read. Returns the name of a table on this connection alone."""
        name = f"_remembered_{hashlib.sha256(sql.encode()).hexdigest()[:16]}"
        if name not in self._tables:
            self.execute(f"CREATE OR REPLACE TEMP TABLE {name} AS {sql}")
            self._tables.add(name)
        return name

    def rows(self, sql: str, *parameters: object) -> list[SqlRow]:
        cursor = self.connection.execute(sql, parameters)
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    def first(self, sql: str, *parameters: object) -> SqlRow | None:
        return next(iter(self.rows(sql, *parameters)), None)

    def one(self, sql: str, *parameters: object) -> SqlRow:
        """The row of a query that always has one, such as an aggregate."""
        return self.rows(sql, *parameters)[0]

    def structs(self, shape: type[T], sql: str, *parameters: object) -> list[T]:
        """Each row as a `shape`, whose fields are named like the columns."""
        return [msgspec.convert(row, shape) for row in self.rows(sql, *parameters)]

    def struct(self, shape: type[T], sql: str, *parameters: object) -> T:
        """The row of a query that always has one, as a `shape`."""
        return self.structs(shape, sql, *parameters)[0]

    def tuples(self, sql: str, *parameters: object) -> list[tuple[Any, ...]]:
        """For a few columns that are unpacked at once."""
        return self.connection.execute(sql, parameters).fetchall()

    def values(self, sql: str, *parameters: object) -> tuple[Any, ...]:
        return self.tuples(sql, *parameters)[0]

    def arrays(self, sql: str, *parameters: object) -> dict[str, Any]:
        """Each column as a NumPy array."""
        return self.connection.execute(sql, parameters).fetchnumpy()

    def exists(self, sql: str, *parameters: object) -> bool:
        return bool(self.tuples(f"SELECT 1 FROM ({sql}) LIMIT 1", *parameters))

    def value(self, sql: str, *parameters: object) -> Any:
        row = self.first(sql, *parameters)
        return None if row is None else next(iter(row.values()))

    def columns(self, table: str) -> dict[str, str]:
        return {row["column_name"]: row["column_type"] for row in self.rows(f"DESCRIBE {table}")}

    def insert(self, table: str, run_id: str, records: Sequence[object]) -> None:
        """Insert records as one JSON value, which needs no scratch file and beats executemany a hundredfold."""
        if not records:
            return
        encoded = msgspec.json.encode(records).decode()
        columns = {name: kind for name, kind in self.columns(table).items() if f'"{name}":' in encoded}
        columns.pop("run_id", None)
        times = {name for name, kind in columns.items() if kind.startswith("TIMESTAMP")}
        shape = msgspec.json.encode([columns | dict.fromkeys(times, "DOUBLE")]).decode()
        fields = ", ".join(f'{"to_timestamp" if name in times else ""}(r."{name}") AS "{name}"' for name in columns)
        self.execute(
            f"INSERT INTO {table} BY NAME SELECT ? AS run_id, {fields} "
            f"FROM (SELECT unnest(from_json(?::VARCHAR, {quote(shape)})) AS r)",
            run_id,
            encoded,
        )

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.execute("BEGIN")
        try:
            yield
        except BaseException:
            with suppress(duckdb.Error):
                self.execute("ROLLBACK")
            raise
        self.execute("COMMIT")


def in_memory() -> Db:
    db = Db(duckdb.connect(config=CONFIG))
    make_tables(db)
    return db


@contextmanager
def connect(path: Path, *, write: bool, wait_s: float = LOCK_WAIT_S) -> Iterator[Db]:
    """Open the store at the current schema version. A writer creates it if need be."""
    try:
        if write and not path.exists():
            _create(path)
        _check_file(path)
        with _connect_when_free(path, write, wait_s) as connection:
            db = Db(connection)
            version = _schema_version(db, path)
            if version == len(MIGRATIONS):
                yield db
                return
            if write:
                migrate_file(db, version, path)
        with connect(path, write=True, wait_s=wait_s) if write else _migrated_for_reading(path, wait_s) as db:
            yield db
    except (duckdb.IOException, duckdb.FatalException, duckdb.TransactionException) as error:
        raise _explain(path, error) from None
    except (duckdb.SerializationException, duckdb.InternalException) as error:
        raise _damaged(path, error) from None
    except duckdb.Error as error:
        if "corrupt" in str(error).lower():
            raise _damaged(path, error) from None
        raise


@contextmanager
def _migrated_for_reading(path: Path, wait_s: float) -> Iterator[Db]:
    """An older store that cannot be written, such as an archived one, is read through a migrated copy."""
    with ExitStack() as stack:
        try:
            db = stack.enter_context(connect(path, write=True, wait_s=wait_s))
        except StoreUnavailable:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            with _connect_when_free(path, False, wait_s):  # keeps writers out meanwhile
                for file in filter(Path.exists, (Path(f"{path}.wal"), path)):
                    shutil.copyfile(file, folder / file.name)
            with suppress(OSError):  # then names are hidden under other hashes, for this reading only
                shutil.copyfile(salt_path(path), salt_path(folder / path.name))
            db = stack.enter_context(connect(folder / path.name, write=True))
        yield db


def _create(path: Path) -> None:
    """Build the store under another name, so that a crash never leaves half of one."""
    if not path.parent.is_dir():
        raise BadInput(f"--store: the folder {path.parent} does not exist. Create it, or choose another.")
    draft = path.with_name(f"{path.name}.{os.getpid()}.new")
    try:
        with duckdb.connect(str(draft.absolute()), config=CONFIG) as connection:
            make_tables(Db(connection))
            connection.execute("CHECKPOINT")
        try:
            os.link(draft, path)  # unlike a rename, never replaces a store that another run just made
        except OSError:
            if not path.exists():
                draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)
        Path(f"{draft}.wal").unlink(missing_ok=True)


def _check_file(path: Path) -> None:
    try:
        with path.open("rb") as file:
            magic = file.read(12)[8:]
    except FileNotFoundError:
        raise BadInput(f"There is no store at {path}. Make a run first, or name the store with --store.") from None
    except OSError as error:
        raise BadInput(f"--store: cannot read {path}: {error.strerror}.") from None
    if magic != b"DUCK":
        raise _damaged(path, "it is not a DuckDB file")


def _connect_when_free(path: Path, write: bool, wait_s: float) -> AbstractContextManager[duckdb.DuckDBPyConnection]:
    def open_store() -> duckdb.DuckDBPyConnection:
        """A migration may replace the file between our opening it and our getting its lock."""
        while True:
            before = path.stat()
            connection = duckdb.connect(str(path.absolute()), read_only=not write, config=CONFIG)
            if os.path.samestat(before, path.stat()):
                return connection
            connection.close()

    return in_turn(path, open_store, wait_s)


def _schema_version(db: Db, path: Path) -> int:
    try:
        version = int(db.value("SELECT max(schema_version) FROM meta"))
    except (duckdb.CatalogException, duckdb.BinderException, TypeError):
        raise BadInput(f"{path} is a DuckDB file but not a tidegauge store. Choose another with --store.") from None
    if version > len(MIGRATIONS):
        raise BadInput(
            f"The store {path} is from a newer tidegauge (schema {version}; this one reads up to "
            f"{len(MIGRATIONS)}). Upgrade tidegauge, or choose another --store."
        )
    return version


def _explain(path: Path, error: duckdb.Error) -> TidegaugeError:
    cause = re.search(r"No space left on device|File too large|Permission denied|Read-only file|quota", str(error))
    if cause is None:
        return _damaged(path, error)
    return StoreUnavailable(
        f"Cannot write the store {path}: {cause[0]}. Earlier data is untouched. "
        "Free some disk space, or choose another --store."
    )


def _damaged(path: Path, cause: object) -> BadInput:
    return BadInput(
        f"The store {path} is damaged or is not a store ({str(cause).splitlines()[0][:200]}). "
        "It was left as it is. Restore it from a backup, or choose another --store."
    )
