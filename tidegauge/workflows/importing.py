"""`tidegauge import`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from loadgen.target import shown_url
from telemetry.errors import BadInput
from telemetry.figures.scope import Scope
from telemetry.figures.series import extent
from telemetry.files.piped import as_plain_files
from telemetry.files.times import TimeReader, parse_date_order, parse_zone, zone_name
from telemetry.importers import history, merge, settling
from telemetry.importers.detect import Source, detect
from telemetry.importers.formats.nginx_fields import compile_format
from telemetry.importers.log_format import LogFile
from telemetry.importers.staging import ImportTally, Options, open_staging
from telemetry.importers.table import TableForm
from telemetry.importers.table_rows import parse_mapping
from telemetry.records import LogRole, Run, RunSource, RunStatus, ServerProtocol
from telemetry.results import Imported, ImportedFile
from telemetry.store.access import find_run, writing
from telemetry.store.db import Db, in_memory
from tidegauge.workflows.runs import new_run, parse_tags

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


def import_into_store(
    files: Sequence[str | Path], store: Path, flags: ImportFlags, progress: Callable[[str], None] = lambda _: None
) -> Imported:
    """All the files go into one run, or none does."""
    with as_plain_files(files) as paths:
        imported = _import_files(paths, store, flags, progress)
    for file in imported.files:
        file.file = file.file if Path(file.file) in map(Path, files) else Path(file.file).name
    return imported


def _import_files(files: list[Path], store: Path, flags: ImportFlags, progress: Callable[[str], None]) -> Imported:
    times = TimeReader(parse_zone(flags.timezone or "UTC"), parse_date_order(flags.date_order))
    columns, tags, name = parse_mapping(list(flags.columns)), parse_tags(list(flags.tags)), flags.name
    options = Options(times, flags.timezone is not None, columns, flags.log_format, flags.host, progress=progress)
    if flags.log_format:
        compile_format(flags.log_format)
    scratch = in_memory()
    # Access logs first: they lend the error log their zone, and other tables of the same requests defer to them.
    sources = sorted(
        (detect(file, options, scratch) for file in files), key=lambda s: s.role is not LogRole.PROXY_ACCESS
    )
    with writing(store) as db:
        db.execute(f"SET memory_limit = '{_MEMORY_LIMIT}'")
        options.visitor_salt = None if flags.keep_addresses else db.value("SELECT visitor_salt FROM meta")
        identities = [history.identify(db, source.path) for source in sources]
        run = find_run(db, flags.into) if flags.into else _earlier_run(db, identities, name)
        tallies = [ImportTally(file=str(source.path), format=source.name) for source in sources]
        staged = []
        for number, (source, identity, tally) in enumerate(zip(sources, identities, tallies, strict=True)):
            earlier = identity.read_with(run.run_id) if run else {}
            _refuse_another_reading(source, earlier, options)
            if run is None or not identity.is_unchanged_in(run.run_id):
                tally.read_before_lines = identity.lines_read_otherwise(run.run_id) if run else 0
                given_host = flags.host or earlier.get("--host")
                host = given_host or earlier.get("host") or _host_of(source.path, files)
                _stage(db, source, identity, LogFile(options, tally, host, bool(given_host)), earlier)
                staged.append(number)
                if (
                    run is None
                    and source.table
                    and source.table.form is TableForm.PARQUET
                    and (run_id := history.rewritten_run(db, tally))
                ):
                    run = find_run(db, run_id) if name in (None, find_run(db, run_id).name) else None
        if run is None and not any(tally.rows for tally in tallies):
            raise BadInput(
                f"There is nothing to import in {', '.join(map(str, files))}: no inference requests or events."
            )
        run = run or new_run(RunSource.IMPORT, name, [])
        assumed_zone = next(filter(None, (tally.read_with.get("--timezone") for tally in tallies)), None)
        with db.transaction():
            for number in staged:
                progress(f"{sources[number].path.name}: storing")
                replaced = history.remember(db, run.run_id, identities[number], tallies[number], sources[number].role)
                settling.place_repeated_deaths(db, run.run_id, tallies[number])
                tallies[number].added = merge.merge(db, run, tallies[number], sources[number].role) - replaced
            settling.settle_outcomes(db, run.run_id)
            if run.source == RunSource.IMPORT:
                _describe(db, run, sources, tags, flags.target, assumed_zone)
    _warn_of_two_proxies(sources, tallies)
    results = [_result(tally, unchanged=number not in staged) for number, tally in enumerate(tallies)]
    added = sum(result.added for result in results)
    return Imported(run_id=run.run_id, name=run.name, added=added, assumed_timezone=assumed_zone, files=results)


def _host_of(path: Path, paths: list[Path]) -> str:
    """Its name without the endings that rotation adds; and its folder, if another's file has that name."""

    def stem(path: Path) -> str:
        return re.sub(r"(\.[A-Za-z]\w*)(\..*|-\d+.*)?$", "", path.name) or path.name

    is_shared = any(stem(other) == stem(path) and other.parent != path.parent for other in paths)
    return f"{path.absolute().parent.name}/{stem(path)}" if is_shared else stem(path)


def _flags(source: Source, options: Options) -> dict[str, str]:
    mapping = ",".join(map("=".join, sorted(options.columns.items()))) if source.table else ""
    flags = {"--timezone": zone_name(options.times.zone), "--map": mapping}
    return flags | ({"--host": options.host} if options.host else {})


def _refuse_another_reading(source: Source, earlier: dict[str, str], options: Options) -> None:
    """Its rows would come out different, and be stored beside the old ones."""
    for flag, value in _flags(source, options).items():
        if earlier.get(flag, value) != value and (options.zone_given or flag != "--timezone"):
            raise BadInput(
                f"{source.path} was imported before, with {flag} {earlier[flag] or 'left out'}. "
                "Give the same again, or read it afresh into a new run with a new --name."
            )


def _stage(db: Db, source: Source, identity: history.Identity, file: LogFile, earlier: dict[str, str]) -> None:
    options, tally = file.options, file.tally
    times, usual_zone = options.times, options.times.zone
    options.progress(f"{source.path.name}: reading")
    times.forget_file()
    times.written_by_s = source.path.stat().st_mtime
    # A fixed offset that it was read with gives way to a zone which an access log has since shown to change its clock.
    keeps_zone = "--timezone" in earlier and not times.has_learned_a_change
    if keeps_zone:
        times.zone = parse_zone(earlier["--timezone"])
    open_staging(db, tally)
    source.stage(db, file, identity.last_line_open)
    tally.refuse_if_mostly_bad()
    if times.repeated:
        tally.repeated_times = times.repeated
        file.warn(
            f"the clock was put back, so {times.repeated[0].text} and the hour around it came twice. "
            "Such times were placed by the order of the lines."
        )
    if times.assumed_year:
        file.warn(f"its times have no year. By the file's own date, the last was taken to be in {times.assumed_year}.")
    tally.read_with = _flags(source, options)
    if not times.assumed_zone:
        del tally.read_with["--timezone"]
    if any(log.role in (LogRole.SERVER, LogRole.GPU) for log in source.logs):
        tally.read_with |= {"host": file.host, "--host": file.host if file.is_host_given else ""}
    if keeps_zone:
        times.zone = usual_zone


def _warn_of_two_proxies(sources: list[Source], tallies: list[ImportTally]) -> None:
    names = sorted({log.name for source in sources for log in source.logs if log.role is LogRole.PROXY_ACCESS})
    if len(names) > 1:
        tallies[0].warnings.append(
            f"a request that is in both the {' and the '.join(names)} counts twice, unless its id is the same in each. "
            "If one proxy is in front of the other, import their logs as two runs."
        )


def _result(tally: ImportTally, unchanged: bool) -> ImportedFile:
    result = msgspec.convert(tally, ImportedFile, from_attributes=True)
    result.unchanged = unchanged
    return result


def _earlier_run(db: Db, identities: list[history.Identity], name: str | None) -> Run | None:
    """A new --name asks for a new run."""
    runs = (find_run(db, row.run_id) for identity in identities for row in identity.earlier)
    return next((run for run in runs if name in (None, run.name)), None)


def _describe(
    db: Db, run: Run, sources: list[Source], tags: dict[str, str], target: str | None, assumed_zone: str | None
) -> None:
    scope = Scope((run.run_id,))
    started_s, ended_s = extent(db, scope) or (run.started_at, run.ended_at)
    protocols, notes = {log.protocol for source in sources for log in source.logs}, set(run.known_settings.notes)
    if assumed_zone:
        notes.add(f"Times without a zone were read as {assumed_zone}.")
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
