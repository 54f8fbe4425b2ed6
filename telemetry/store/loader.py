"""Moves journals into a database.

Each chunk of rows is committed together with the offset that it was read up to, so a crash neither doubles nor loses a
row. Once a run's main journal has no writer, the run is closed: what was still open becomes `cancelled`.
"""

from collections.abc import Iterator
from pathlib import Path

from telemetry.journal import (
    FORMAT,
    MAIN,
    JournalReader,
    is_behind,
    is_live,
    journals_by_run,
    note_loaded,
    remove_journal,
    store_of,
)
from telemetry.privacy import Pseudonyms, salts_of
from telemetry.records import Batch, Cancellation, EventCode, RunSource
from telemetry.sql import quote
from telemetry.store.db import Db
from telemetry.store.migration import update_journalled_rows
from telemetry.store.schema import TIME_COLUMNS
from telemetry.store.unanswered import mark_unanswered_sql

CHUNK_BYTES = 1 << 20  # bounds the loader's memory, however long the run
_CHUNKS_AT_ONCE_IF_ENDED = 4  # larger steps are cheaper, and can hold up no traffic once the run is over
_APPENDED = (
    "requests", "ticks", "blits", "tool_calls", "tasks", "events", "samples", "gpu_samples", "gpu_processes",
    "fpga_samples", "results", "probes",
)  # fmt: skip


def catch_up(db: Db, store: Path) -> None:
    for run_id, paths in journals_by_run(store).items():
        is_over = load_run(db, run_id, paths)
        for path in paths:
            if is_over:
                remove_journal(path)
            else:
                note_loaded(path, _loaded_bytes(db, path))


def load_run(db: Db, run_id: str, paths: list[Path]) -> bool:
    """Load what is new in one run's journals. True once they will never hold more."""
    live = [path for path in paths if is_live(path)]  # asked first: a writer may end while we read
    for path in paths:
        _load_file(db, run_id, path, ended=path not in live)
    _note_if_behind(db, run_id, any(map(is_behind, paths)))
    # Only recorded clients can have given up on a silence. Our own time out instead, and cancel only a flowing reply.
    if db.exists("FROM runs WHERE run_id = ? AND source = ?", run_id, RunSource.RECORD):
        db.execute(mark_unanswered_sql(f"run_id = {quote(run_id)}"))
    if not any(path.suffixes[-2] == f".{MAIN}" for path in live):
        _close(db, run_id)
    return not live


def _loaded_bytes(db: Db, path: Path) -> int:
    return int(db.value("SELECT loaded_bytes FROM journals WHERE name = ?", path.name) or 0)


def _load_file(db: Db, run_id: str, path: Path, ended: bool) -> None:
    reader = JournalReader(path, _loaded_bytes(db, path))
    chunk_bytes = CHUNK_BYTES * _CHUNKS_AT_ONCE_IF_ENDED if ended else CHUNK_BYTES
    for batches, last in _chunks(reader, chunk_bytes):
        skipped, reader.damaged_lines = reader.damaged_lines, 0
        if last and ended and reader.torn_bytes:
            skipped += 1
            reader.offset += reader.torn_bytes
        if not batches and not skipped:
            continue
        with db.transaction():
            insert_batches(db, run_id, batches)
            if reader.format < FORMAT:
                update_journalled_rows(db, Pseudonyms(salts_of(store_of(path))), f"run_id = {quote(run_id)}")
            if skipped:
                _note_damage(db, run_id, f"{skipped} torn or damaged journal line(s) were skipped")
            if any(batch.trimmed for batch in batches):
                _note_damage(db, run_id, "earlier records went into another copy of the store, and are not in this one")
            db.execute("DELETE FROM journals WHERE name = ?", path.name)
            db.execute("INSERT INTO journals VALUES (?, ?)", path.name, reader.offset)


def _note_if_behind(db: Db, run_id: str, is_behind_now: bool) -> None:
    noted = f"FROM events WHERE run_id = {quote(run_id)} AND code = {quote(EventCode.RECORDS_HELD_BACK)}"
    if db.exists(noted):
        db.execute(f"DELETE {noted}")
    if is_behind_now:
        _note_damage(db, run_id, "the journal could not be written from here on", EventCode.RECORDS_HELD_BACK)


def _note_damage(db: Db, run_id: str, text: str, code: EventCode = EventCode.JOURNAL_DAMAGE) -> None:
    db.execute(
        f"INSERT INTO events (run_id, ts, source, code, text) "
        f"SELECT ?, coalesce({_last_heard(run_id)}, now()), 'tidegauge', ?, ?",
        run_id,
        code,
        text,
    )


def _chunks(reader: JournalReader, chunk_bytes: int) -> Iterator[tuple[list[Batch], bool]]:
    chunk: list[Batch] = []
    start = reader.offset
    for batch in reader.batches():
        chunk.append(batch)
        if reader.offset - start > chunk_bytes:
            yield chunk, False
            chunk, start = [], reader.offset
    yield chunk, True


def insert_batches(db: Db, run_id: str, batches: list[Batch]) -> None:
    if runs := [batch.run for batch in batches if batch.run]:
        labels = db.tuples("SELECT name, tags FROM runs WHERE run_id = ?", run_id)
        db.execute("DELETE FROM runs WHERE run_id = ?", run_id)
        db.insert("runs", run_id, runs[-1:])
        for name, tags in labels:  # it may have been renamed or tagged while it ran
            db.execute("UPDATE runs SET name = ?, tags = ? WHERE run_id = ?", name, tags, run_id)
    for table in _APPENDED:
        db.insert(table, run_id, [record for batch in batches for record in getattr(batch, table)])

    ended = {request.request_id for batch in batches for request in batch.requests}
    still_open = {request.request_id: request for batch in batches for request in batch.still_open}
    _delete(db, "open_requests", "request_id", run_id, ended | still_open.keys())
    db.insert("open_requests", run_id, [request for key, request in still_open.items() if key not in ended])

    connections = {connection.connection_id: connection for batch in batches for connection in batch.connections}
    _delete(db, "connections", "connection_id", run_id, set(connections))
    db.insert("connections", run_id, list(connections.values()))


def _delete(db: Db, table: str, key: str, run_id: str, values: set[str]) -> None:
    if values:
        db.execute(
            f"DELETE FROM {table} WHERE run_id = ? AND {key} IN (SELECT unnest(string_split(?, chr(10))))",
            run_id,
            "\n".join(values),
        )


def _last_heard(run_id: str) -> str:
    latest = " UNION ALL ".join(
        f"SELECT max({column}) AS ts FROM {table} WHERE run_id = {quote(run_id)}"
        for table, column in TIME_COLUMNS.items()
    )
    return f"(SELECT max(ts) FROM ({latest}))"


def _close(db: Db, run_id: str) -> None:
    """What was still open lasted at least until its worker was last heard."""
    heard = _last_heard(run_id)
    with db.transaction():
        db.execute(
            f"""INSERT INTO requests SELECT o.* REPLACE ('cancelled' AS outcome, $2 AS error,
                    greatest(0, epoch_us(coalesce(t.heard, {heard})) - epoch_us(sent_at)) / 1000 AS latency_ms)
                FROM open_requests o
                LEFT JOIN (SELECT worker, max(ts) AS heard FROM ticks WHERE run_id = $1 GROUP BY ALL) t USING (worker)
                WHERE run_id = $1""",
            run_id,
            Cancellation.OPEN_AT_CRASH,
        )
        db.execute("DELETE FROM open_requests WHERE run_id = ?", run_id)
        db.execute(
            f"UPDATE runs SET status = 'interrupted', ended_at = {heard} WHERE run_id = ? AND status = 'running'",
            run_id,
        )
