"""`tidegauge import`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from loadgen.target import parse_url, shown_url
from reports.analysis.benchy_grid import benchy_grid
from telemetry.errors import BadInput
from telemetry.figures.scope import Scope
from telemetry.figures.series import extent
from telemetry.files.piped import as_plain_files
from telemetry.files.times import TimeReader, parse_date_order, parse_zone
from telemetry.importers import history
from telemetry.importers.detect import detect
from telemetry.importers.file_batch import FileBatch
from telemetry.importers.formats.nginx_fields import compile_format
from telemetry.importers.llama_benchy import is_llama_benchy, read_rows
from telemetry.importers.prometheus import Backfill
from telemetry.importers.prometheus_api import TOKEN_VARIABLES, Prometheus
from telemetry.importers.staging import ImportTally, Options
from telemetry.importers.table_rows import parse_mapping
from telemetry.moments import parse_span
from telemetry.records import Result, ResultKind, Run, RunSource, RunStatus, ServerProtocol
from telemetry.results import Imported, ImportedFile
from telemetry.store.access import find_run, writing
from telemetry.store.archive import is_archive, load_archive
from telemetry.store.db import Db
from telemetry.store.labels import save_labels
from telemetry.store.personal import pseudonyms_of
from tidegauge.workflows.runs import new_run, parse_tags
from tidegauge.workflows.targets import target_url

_MEMORY_LIMIT = "560MiB"


@dataclass(kw_only=True)
class ImportFlags:
    into: str | None = None
    name: str | None = None
    tags: Sequence[str] = ()
    target: str | None = None
    timezone: str | None = None
    date_order: str | None = None
    columns: Sequence[str] = ()
    log_format: str | None = None
    keep_addresses: bool = False
    host: str | None = None
    prometheus: str | None = None
    since: str | None = None
    until: str | None = None


def import_into_store(
    files: Sequence[str | Path], store: Path, flags: ImportFlags, progress: Callable[[str], None] = lambda _: None
) -> Imported:
    """All of it goes into one run, or none does."""
    if not files and not flags.prometheus:
        raise BadInput("There is nothing to import. Name a file, or give --prometheus URL --since 24h.")
    if (flags.since or flags.until) and not flags.prometheus:
        raise BadInput("--since and --until go with --prometheus. Files are read whole: give them to report instead.")
    with as_plain_files(files) as paths:
        if any(map(is_archive, paths)):
            imported = _import_archive(paths, store, flags)
        elif any(map(is_llama_benchy, paths)):
            imported = _import_grid(paths, store, flags)
        else:
            imported = _import(paths, store, flags, progress)
    for file in imported.files[: len(files)]:
        if Path(file.file) not in map(Path, files):  # it was read from a temporary copy
            file.file = Path(file.file).name
    return imported


def open_prometheus(url: str, flag: str = "--prometheus") -> Prometheus:
    if parse_url(url, flag, key_variable=TOKEN_VARIABLES[0]).scheme not in ("http", "https"):
        raise BadInput(f"{flag}: give its http or https URL, as in http://HOST:9090.")
    return Prometheus(url.strip())


def _import(paths: list[Path], store: Path, flags: ImportFlags, progress: Callable[[str], None]) -> Imported:
    times = TimeReader(parse_zone(flags.timezone or "UTC"), parse_date_order(flags.date_order))
    columns, tags = parse_mapping(list(flags.columns)), parse_tags(list(flags.tags))
    options = Options(times, flags.timezone is not None, columns, flags.log_format, flags.host, progress=progress)
    if flags.log_format:
        compile_format(flags.log_format)
    server = open_prometheus(flags.prometheus) if flags.prometheus else None
    asked_span_s = parse_span(flags.since, flags.until, None, times.zone)
    sources = [detect(path, options) for path in paths]
    with writing(store) as db:
        db.execute(f"SET memory_limit = '{_MEMORY_LIMIT}'")
        options.pseudonyms, options.keep_addresses = pseudonyms_of(db, store), flags.keep_addresses
        batch = FileBatch(db, sources, options)
        if (into := find_run(db, flags.into) if flags.into else None) and into.is_predicted:
            raise BadInput(f"--into: {into.title} is a prediction, and real rows stay apart from it. Leave out --into.")
        run = batch.stage(into, flags.name)
        if paths and run is None and not any(file.tally.rows for file in batch.files):
            raise BadInput(
                f"There is nothing to import in {', '.join(map(str, paths))}: no inference requests or events."
            )
        if server and not paths and run is None:
            run = _overlapping_backfill(db, server, _backfill_span_s(asked_span_s, None), flags.name)
        run = run or new_run(RunSource.IMPORT, flags.name, [])
        with db.transaction():
            batch.store(run)
            results = [_result(file.tally, unchanged=not file.is_staged) for file in batch.files]
            if server:
                backfill = Backfill(server, *_backfill_span_s(asked_span_s, extent(db, Scope((run.run_id,)))))
                results.append(_result(backfill.store(db, run, options), unchanged=False))
                run.simulated = run.simulated or backfill.simulated
            if run.source == RunSource.IMPORT:
                _describe(db, run, batch, tags, flags.target and target_url(flags.target))
    added = sum(result.added for result in results)
    return Imported(run_id=run.run_id, name=run.name, added=added, assumed_timezone=batch.assumed_zone, files=results)


def _import_archive(paths: list[Path], store: Path, flags: ImportFlags) -> Imported:
    if len(paths) > 1 or flags.into or flags.prometheus:
        raise BadInput("A file of a whole run is imported by itself, with no other file, --into or --prometheus.")
    tags = parse_tags(list(flags.tags))
    with writing(store) as db, db.transaction():
        runs, added = load_archive(db, paths[0], store)
        for run in runs:
            run.name, run.tags = flags.name or run.name, (run.tags or {}) | tags
            save_labels(db, run)
    file = ImportedFile(file=str(paths[0]), format="whole run", rows=added, added=added, unchanged=not added)
    return Imported(run_id=runs[0].run_id, name=runs[0].name, added=added, assumed_timezone=None, files=[file])


def _import_grid(paths: list[Path], store: Path, flags: ImportFlags) -> Imported:
    if others := [path for path in paths if not is_llama_benchy(path)]:
        raise BadInput(f"{others[0]} is not llama-benchy's, whose results make a grid of their own. Import it apart.")
    if flags.into or flags.prometheus:
        raise BadInput("llama-benchy's results make a grid of their own. Name all its files at once, without --into.")
    by_file = {path: read_rows(path) for path in paths}
    rows = [row for own in by_file.values() for row in own]
    if len(models := sorted({row.model for row in rows})) > 1:
        raise BadInput(
            f"These results are of several models ({', '.join(models[:5])}). Import each one's by themselves."
        )
    target = shown_url(target_url(flags.target)) if flags.target else None
    run = new_run(
        RunSource.GRID, flags.name, list(flags.tags), scenario="llama-benchy", target=target, model=models[0] or None
    )
    run.status, run.protocol = RunStatus.FINISHED, ServerProtocol.OPENAI
    grid = benchy_grid(run, rows)
    with writing(store) as db, db.transaction():
        db.insert("runs", run.run_id, [run])
        db.insert("results", run.run_id, [Result.of(run.created_at, ResultKind.GRID, grid)])
    files = [
        ImportedFile(file=str(path), format="llama-benchy", rows=len(own), added=len(own))
        for path, own in by_file.items()
    ]
    return Imported(run_id=run.run_id, name=run.name, added=len(rows), assumed_timezone=None, files=files)


def _backfill_span_s(
    asked: tuple[float | None, float | None], of_run: tuple[float, float] | None
) -> tuple[float, float]:
    """Without --since, it is the span of what the run already holds."""
    since_s, until_s = asked
    if since_s is None:
        if of_run is None:
            raise BadInput("--prometheus needs to know how far back to read. Add, say, --since 24h.")
        since_s, until_s = of_run[0], until_s or of_run[1]
    until_s = min(until_s or time.time(), time.time())
    if since_s >= until_s:
        raise BadInput("--since must be in the past, and before --until.")
    return since_s, until_s


def _overlapping_backfill(db: Db, server: Prometheus, span_s: tuple[float, float], name: str | None) -> Run | None:
    """Asked again for some of the same time, it extends that run. A new --name asks for a new one."""
    runs = (find_run(db, run_id) for run_id in history.backfilled_runs(db, server.url))
    return next((run for run in runs if name in (None, run.name) and extent(db, Scope((run.run_id,), *span_s))), None)


def _result(tally: ImportTally, unchanged: bool) -> ImportedFile:
    result = msgspec.convert(tally, ImportedFile, from_attributes=True)
    result.unchanged = unchanged
    return result


def _describe(db: Db, run: Run, batch: FileBatch, tags: dict[str, str], target: str | None) -> None:
    scope, sources = Scope((run.run_id,)), [file.source for file in batch.files]
    started_s, ended_s = extent(db, scope) or (run.started_at, run.ended_at)
    protocols, notes = {log.protocol for source in sources for log in source.logs}, set(run.known_settings.notes)
    if batch.assumed_zone:
        notes.add(f"Times without a zone were read as {batch.assumed_zone}.")
    is_fpga = ServerProtocol.FPGA in protocols or db.exists(f"FROM {scope.requests} WHERE infer_ms NOT NULL")
    described = msgspec.structs.replace(
        run,
        status=RunStatus.FINISHED,
        started_at=started_s,
        ended_at=ended_s,
        target=shown_url(target) if target else run.target,
        protocol=run.protocol or (ServerProtocol.FPGA if is_fpga else next(filter(None, protocols), None)),
        simulated=run.simulated or any(source.simulated for source in sources),
        tags=(run.tags or {}) | tags,
        settings={"notes": sorted(notes)},
    )
    db.execute("DELETE FROM runs WHERE run_id = ?", run.run_id)
    db.insert("runs", run.run_id, [described])
