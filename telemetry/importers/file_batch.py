"""The files of one import: which run has seen them, and reading those that it has not."""

import re
from dataclasses import dataclass
from pathlib import Path

from telemetry.errors import BadInput
from telemetry.files.times import parse_zone, zone_name
from telemetry.importers import history, merge, settling
from telemetry.importers.detect import Source
from telemetry.importers.log_format import LogFile
from telemetry.importers.staging import ImportTally, Options, open_staging
from telemetry.importers.table_cells import TableForm
from telemetry.records import LogRole, Run
from telemetry.store.access import find_run
from telemetry.store.db import Db
from telemetry.store.personal import hide_in_events

# Stored in place of --timezone for a file that was read across a change of the clock that an access log showed.
_CHANGING_ZONE = "the access log's time"


@dataclass
class BatchFile:
    source: Source
    identity: history.Identity
    tally: ImportTally
    is_staged: bool = False


class FileBatch:
    def __init__(self, db: Db, sources: list[Source], options: Options) -> None:
        self._db, self._options = db, options
        # Access logs first: they lend the error log their zone, and other tables of the same requests defer to them.
        self.files = [
            BatchFile(source, history.identify(db, source.path), ImportTally(file=str(source.path), format=source.name))
            for source in sorted(sources, key=lambda source: source.role is not LogRole.PROXY_ACCESS)
        ]

    @property
    def assumed_zone(self) -> str | None:
        return next(filter(None, (file.tally.read_with.get("--timezone") for file in self.files)), None)

    def stage(self, into: Run | None, name: str | None) -> Run | None:
        """Returns the run that the files belong to, if there is one yet. A new `name` asks for a new run."""
        run = into or self._named([row.run_id for file in self.files for row in file.identity.earlier], name)
        salt_id = self._options.pseudonyms.salt_id
        for file in self.files:
            earlier = file.identity.read_with(run.run_id) if run else {}
            _refuse_another_reading(file.source, earlier, self._options)
            if run and file.identity.is_unchanged_in(run.run_id):
                continue
            file.tally.known_lines = file.identity.lines_hashed_otherwise(run.run_id, salt_id) if run else 0
            given_host = self._options.host or earlier.get("--host")
            host = given_host or earlier.get("host") or _host_of(file.source.path, self._paths())
            log = LogFile(self._options, file.tally, host, bool(given_host))
            _stage(self._db, file.source, file.identity, log, earlier)
            file.is_staged = True
            is_parquet = file.source.table and file.source.table.form is TableForm.PARQUET
            if run is None and is_parquet and (run_id := history.rewritten_run(self._db, file.tally)):
                run = self._named([run_id], name)
        self._warn_of_two_proxies()
        return run

    def store(self, run: Run) -> None:
        """Call within a transaction."""
        pseudonyms, keep_addresses = self._options.pseudonyms, self._options.keep_addresses
        if history.has_another_salt(self._db, run.run_id, pseudonyms.salt_id) and self.files:
            self.files[0].tally.warnings.append(
                "this run was imported under another salt, so its visitors will not match the new ones, and a line "
                "that it has from another file is stored twice. Keep STORE.salt with the store."
            )
        for file in self.files:
            if file.is_staged:
                self._options.progress(f"{file.source.path.name}: storing")
                replaced = history.remember(
                    self._db, run.run_id, file.identity, file.tally, file.source.role, pseudonyms.salt_id
                )
                hide_in_events(self._db, pseudonyms, file.tally.staged("events"), run.run_id, keep_addresses)
                settling.place_repeated_deaths(self._db, run.run_id, file.tally)
                file.tally.added = merge.merge(self._db, run, file.tally, file.source.role) - replaced
        settling.settle_outcomes(self._db, run.run_id)

    def _paths(self) -> list[Path]:
        return [file.source.path for file in self.files]

    def _named(self, run_ids: list[str], name: str | None) -> Run | None:
        runs = (find_run(self._db, run_id) for run_id in run_ids)
        return next((run for run in runs if name in (None, run.name)), None)

    def _warn_of_two_proxies(self) -> None:
        logs = (log for file in self.files for log in file.source.logs)
        if len(names := sorted({log.name for log in logs if log.role is LogRole.PROXY_ACCESS})) > 1:
            self.files[0].tally.warnings.append(
                f"a request that is in both the {' and the '.join(names)} counts twice, unless its id is the same in "
                "each. If one proxy is in front of the other, import their logs as two runs."
            )


def _host_of(path: Path, paths: list[Path]) -> str:
    """Names a host after its log file, less the endings that rotation adds. Two of one name get their folders too."""

    def stem(path: Path) -> str:
        return re.sub(r"(\.[A-Za-z]\w*)(\..*|-\d+.*)?$", "", path.name) or path.name

    is_shared = any(stem(other) == stem(path) and other.parent != path.parent for other in paths)
    return f"{path.absolute().parent.name}/{stem(path)}" if is_shared else stem(path)


def _flags(source: Source, options: Options) -> dict[str, str]:
    mapping = ",".join(map("=".join, sorted(options.columns.items()))) if source.table else ""
    flags = {
        "--timezone": _CHANGING_ZONE if options.times.has_learned_a_change else zone_name(options.times.zone),
        "--map": mapping,
    }
    if options.host:
        flags["--host"] = options.host
    return flags


def _refuse_another_reading(source: Source, earlier: dict[str, str], options: Options) -> None:
    """Refuses other flags than the file was first read with. Its rows would differ, and so be stored twice."""
    for flag, value in _flags(source, options).items():
        if flag == "--timezone" and not options.zone_given:
            continue  # `_stage` reads it in the earlier zone
        if earlier.get(flag, value) not in (value, _CHANGING_ZONE):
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
    # The file is read in the same zone as before, unless an access log has now shown a change of the clock.
    keeps_zone = "--timezone" in earlier and not times.has_learned_a_change
    if keeps_zone and earlier["--timezone"] == _CHANGING_ZONE:
        if not options.zone_given:
            raise BadInput(
                f"{source.path} spans a change of the clock, which only its access log showed. "
                "Import that with it, or name the zone with --timezone, as in Europe/Paris."
            )
        keeps_zone = False
    if keeps_zone:
        times.zone = parse_zone(earlier["--timezone"])
    open_staging(db, tally)
    source.stage(db, file, identity.last_line_open)
    tally.refuse_if_unreadable(times.spelled)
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
