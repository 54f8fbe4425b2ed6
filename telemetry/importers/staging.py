"""What every importer shares: its options, its tally of a file, and the staging tables."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from telemetry.errors import AmbiguousDate, BadInput, UnreadableFile
from telemetry.files.times import RepeatedTime, TimeReader
from telemetry.privacy import Pseudonyms
from telemetry.records import Event, FpgaRollup, FpgaSample, GpuProcess, GpuSample, Request, Sample
from telemetry.results import BadRow
from telemetry.store.db import Db

ParsedRecord = Request | Event | Sample | GpuSample | GpuProcess | FpgaSample | FpgaRollup
TABLES: dict[type, str] = {
    Request: "requests",
    Event: "events",
    Sample: "samples",
    GpuSample: "gpu_samples",
    GpuProcess: "gpu_processes",
    FpgaSample: "fpga_samples",
    FpgaRollup: "fpga_rollups",
}
MAX_EVENT_CHARS = 500
MAX_PROXY_MESSAGE_CHARS = 300
CLIENT_CLOSED = 499  # nginx's status for a client that left first
LARGEST_STATUS = 999
LARGEST_VALUE = 1e10  # of a count, or of a time in milliseconds
SHOWN_BAD_ROWS = 5
BATCH_ROWS = 10_000
_HOPELESS_AFTER_ROWS = 10_000  # a file that opens with this many bad rows is refused without reading the rest


@dataclass
class Options:
    times: TimeReader
    zone_given: bool = False
    columns: dict[str, str] = field(default_factory=dict)  # ours to the file's
    log_format: str | None = None
    host: str | None = None  # whose logs these are
    # The default has a throwaway salt. It serves to detect a file's format, which is done before the store is opened.
    pseudonyms: Pseudonyms = field(default_factory=lambda: Pseudonyms([secrets.token_hex()]))
    keep_addresses: bool = False
    progress: Callable[[str], None] = lambda _: None


@dataclass
class ImportTally:
    """What became of one file."""

    file: str
    format: str
    rows: int = 0
    added: int = 0
    passed_over: int = 0
    bad: int = 0
    bad_rows: list[BadRow] = field(default_factory=list)
    torn_last_line: bool = False
    last_request_id: str | None = None
    ids_are_unique: bool = False  # because we made them
    read_with: dict[str, str] = field(default_factory=dict)  # each flag that decided its rows, and the value
    used_columns: dict[str, str] = field(default_factory=dict)  # the file's name to ours
    ignored_columns: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    repeated_times: list[RepeatedTime] = field(default_factory=list)
    keys: dict[str, str] = field(default_factory=dict)  # by table: what its rows are known by, if not by all they hold
    known_lines: int = 0  # how many of its first lines are stored already, under another salt's hashes
    hides_dead_streams: bool = False  # it logs a stream that died as a 200, so only an error log shows those
    foreign: int = 0  # of the bad rows, those that seem to be another program's
    # Rows that a flag, or another way of saving the file, would make readable; and the first one's message
    unclear: int = 0
    first_unclear: str | None = None

    def staged(self, table: str) -> str:
        """The temporary table that holds this file's rows until every file has been read."""
        return f"_{table}_{id(self)}"

    def reject(self, line: int, error: Exception) -> None:
        if isinstance(error, AmbiguousDate | UnreadableFile):
            self.unclear += 1
            self.first_unclear = self.first_unclear or f"{self.file}, line {line}: {error}. Nothing was imported."
        self.bad += 1
        if len(self.bad_rows) < SHOWN_BAD_ROWS:
            self.bad_rows.append(BadRow(line, str(error)[:200]))
        if self.bad > _HOPELESS_AFTER_ROWS and not self.rows + self.passed_over:
            self.refuse_if_unreadable()

    def refuse_if_unreadable(self, spelled_times: int = 0) -> None:
        """Refuses the file if half of it needs a flag, or if most of it is bad.

        A few unclear dates among ISO ones are only damaged rows. But the `spelled_times` that could be read are
        probably in the same spelling as the unclear ones, so they count towards needing --date-order.
        """
        if self.first_unclear and 2 * (self.unclear + spelled_times) >= self.unclear + self.rows:
            raise BadInput(self.first_unclear)
        # Another program's lines are held against the file only if it has no good rows at all.
        own_bad = self.bad - self.foreign if self.rows else self.bad
        if own_bad > self.rows + self.passed_over:
            first = self.bad_rows[0]
            raise BadInput(
                f"{self.file} is mostly not readable as {self.format}: {self.bad:,} bad rows, the first at line "
                f"{first.line} ({first.problem}). Nothing was imported. See --map and --log-format."
            )


def open_staging(db: Db, tally: ImportTally) -> None:
    for table in TABLES.values():
        db.execute(f"CREATE TEMP TABLE {tally.staged(table)} AS FROM {table} LIMIT 0")


def stage(db: Db, records: Iterable[ParsedRecord], tally: ImportTally, options: Options) -> None:
    waiting: defaultdict[type, list[ParsedRecord]] = defaultdict(list)
    for record in records:
        tally.rows += 1
        batch = waiting[kind := type(record)]
        batch.append(record)
        if len(batch) == BATCH_ROWS:
            db.insert(tally.staged(TABLES[kind]), "", waiting.pop(kind))
            options.progress(f"{Path(tally.file).name}: {tally.rows:,} rows")
    for kind, batch in waiting.items():
        db.insert(tally.staged(TABLES[kind]), "", batch)
