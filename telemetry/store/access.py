"""How commands reach the store: catch up on journals first, and hold it no longer than needed."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import msgspec

from telemetry.errors import BadInput, StoreUnavailable, TidegaugeError, suggestion
from telemetry.journal import JournalReader, journal_path, journals_by_run
from telemetry.records import Batch, Run, RunSource
from telemetry.store.db import Db, connect, in_memory
from telemetry.store.kept import kept_report
from telemetry.store.loader import catch_up, load_run


@contextmanager
def writing(store: Path) -> Iterator[Db]:
    with connect(store, write=True) as db:
        catch_up(db, store)
        yield db


@contextmanager
def reading(store: Path) -> Iterator[Db]:
    if journals_by_run(store):
        with writing(store):
            pass
    with connect(store, write=False) as db:
        yield db


@contextmanager
def reading_run(store: Path, reference: str | None) -> Iterator[tuple[Db, Run]]:
    """Open one run, or a recording's history: from the store, or from its journal when the store cannot be had."""
    with ExitStack() as stack:
        try:
            db = stack.enter_context(reading(store))
        except StoreUnavailable as unavailable:
            run = _journalled_run(store, reference)
            if run is None:
                raise
            db = in_memory()
            db.unavailable = str(unavailable)
            stack.enter_context(closing(db.connection))
            paths = journals_by_run(store).get(run.run_id, [])
            load_run(db, run.run_id, paths)
            if any((head := _first_batch(path)) and head.trimmed for path in paths):
                raise  # the journal has only the run's end
            reference = run.run_id
        yield db, find_history(db, reference)


def check_store(store: Path) -> None:
    """Refuse a damaged or newer store before any load is sent. A held one is no obstacle."""
    try:
        with connect(store, write=not store.exists(), wait_s=0):
            pass
    except StoreUnavailable:
        if not store.exists():
            raise


def peek_runs(store: Path) -> list[Run]:
    """Newest first, and only if the store can be had at once."""
    try:
        with connect(store, write=False, wait_s=0) as db:
            return list_runs(db)
    except TidegaugeError:
        return []


def _first_batch(path: Path) -> Batch | None:
    return next(JournalReader(path).batches(), None)


def _journalled_run(store: Path, reference: str | None) -> Run | None:
    heads = (_first_batch(journal_path(store, run_id)) for run_id in journals_by_run(store))
    runs = [head.run for head in heads if head and head.run and reference in (None, head.run.run_id, head.run.name)]
    return max(runs, key=lambda run: run.created_at, default=None)


def list_runs(db: Db, where: str = "true", *parameters: object) -> list[Run]:
    """Runs, newest first."""
    rows = db.rows(
        "SELECT * REPLACE (epoch(created_at) AS created_at, epoch(started_at) AS started_at, "
        f"epoch(ended_at) AS ended_at) FROM (FROM runs WHERE {where}) ORDER BY created_at DESC",
        *parameters,
    )
    decoded = [
        row | {key: msgspec.json.decode(row[key] or "null") for key in ("settings", "tags", "server")} for row in rows
    ]
    return msgspec.convert(decoded, list[Run])


def find_run(db: Db, reference: str | None) -> Run:
    """The run with this id, else the newest with this name, else (given None) the newest that really happened."""
    runs = list_runs(db)
    if not runs:
        raise BadInput("The store holds no runs yet. Make one with 'tidegauge run' or 'tidegauge import'.")
    if reference is None:
        return next((run for run in runs if not run.is_predicted), runs[0])
    matches = [run for run in runs if run.run_id == reference] or [run for run in runs if run.name == reference]
    if not matches:
        known = dict.fromkeys(run.title for run in runs)
        raise BadInput(f"No run is called '{reference}'. {suggestion(reference, known)} 'tidegauge runs' lists them.")
    return matches[0]


def history_of(db: Db, run: Run) -> list[Run]:
    """Newest first. Starting `record` or `watch` again under the same name carries on what the name stood for."""
    if run.name and run.source in (RunSource.RECORD, RunSource.WATCH):
        return list_runs(db, "name = ? AND source = ?", run.name, run.source)
    return [run]


def find_history(db: Db, reference: str | None) -> Run:
    """As `find_run`, but the newest run of a history stands for all of it, unless it is asked for by its id."""
    run = find_run(db, reference)
    if run.run_id == reference:
        return run
    runs = history_of(db, run)
    if len(runs) == 1 or kept_report(db, run.run_id):
        return run
    return msgspec.structs.replace(
        run,
        continues=[earlier.run_id for earlier in runs[1:]],
        started_at=min(own.began_s for own in runs),
        simulated=run.simulated or any(own.simulated for own in runs),
    )
