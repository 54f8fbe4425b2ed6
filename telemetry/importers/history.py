"""Recognising a file that was imported before. It starts with the same bytes, whatever it is called now."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from telemetry.files.text import open_bytes
from telemetry.importers.staging import ImportTally
from telemetry.records import LogRole
from telemetry.store.db import Db

_CHUNK_BYTES = 1 << 20


class EarlierImport(msgspec.Struct):
    run_id: str
    bytes: int
    sha256: str
    unfinished_id: str | None  # of a request read from a last line that had no newline
    read_with: str | None  # JSON
    salt_id: str | None  # None if its rows cannot be known again under any salt
    lines: int = 0


@dataclass
class Identity:
    bytes: int
    sha256: str
    last_line_open: bool
    earlier: list[EarlierImport]  # of the files that this one starts with, newest first

    def is_unchanged_in(self, run_id: str) -> bool:
        return any(earlier.run_id == run_id and earlier.bytes == self.bytes for earlier in self.earlier)

    def last_import_into(self, run_id: str) -> EarlierImport | None:
        return next((earlier for earlier in self.earlier if earlier.run_id == run_id), None)

    def lines_hashed_otherwise(self, run_id: str, salt_id: str) -> int:
        """How many of its first lines are in that run under another salt, as when a store has lost its own."""
        return max((row.lines for row in self.earlier if row.run_id == run_id and row.salt_id != salt_id), default=0)

    def read_with(self, run_id: str) -> dict[str, str]:
        """The flags that decided what its rows in that run are."""
        earlier = self.last_import_into(run_id)
        return msgspec.json.decode(earlier.read_with, type=dict[str, str]) if earlier and earlier.read_with else {}


def identify(db: Db, path: Path) -> Identity:
    """Hashes the file once, noting the hash on the way at each length that an earlier file had."""
    known = db.structs(
        EarlierImport, "SELECT * EXCLUDE (imported_at) FROM imports WHERE bytes > 0 ORDER BY imported_at DESC"
    )
    lengths_ahead = sorted({row.bytes for row in known}, reverse=True)
    digest, size, lines = hashlib.sha256(), 0, 0
    last_byte = b"\n"  # apart from NULs, which end a line in UTF-16
    lines_of_prefix: dict[tuple[int, str], int] = {}  # by the prefix's length and hash
    with open_bytes(path) as file:
        while chunk := file.read(min(_CHUNK_BYTES, lengths_ahead[-1] - size) if lengths_ahead else _CHUNK_BYTES):
            digest.update(chunk)
            size += len(chunk)
            last_byte = (last_byte + chunk[-2:]).rstrip(b"\0")[-1:]
            if lengths_ahead:
                lines += chunk.count(b"\n")
            if lengths_ahead and size == lengths_ahead[-1]:
                lines_of_prefix[lengths_ahead.pop(), digest.hexdigest()] = lines
    earlier = [row for row in known if (row.bytes, row.sha256) in lines_of_prefix]
    for row in earlier:
        row.lines = lines_of_prefix[row.bytes, row.sha256]
    return Identity(size, digest.hexdigest(), last_byte not in b"\r\n", earlier)


def has_another_salt(db: Db, run_id: str, salt_id: str) -> bool:
    """Whether the run's last access log was hashed with a salt other than this one."""
    last = "SELECT arg_max(salt_id, imported_at) FROM imports WHERE run_id = ? AND log_role = ?"
    return db.value(last, run_id, LogRole.PROXY_ACCESS) not in (None, salt_id)


def rewritten_run(db: Db, tally: ImportTally) -> str | None:
    """A Parquet file grows by being written anew. It is known by its name, and by holding all of a run's rows."""
    candidates = db.tuples(
        "SELECT DISTINCT run_id FROM imports WHERE file = ? AND log_role = ?",
        Path(tally.file).name,
        LogRole.REQUEST_TABLE,
    )
    staged = tally.staged("requests")
    lacking = f"FROM (FROM requests WHERE run_id = ?) ANTI JOIN {staged} USING (request_id, sent_at)"
    return next((run_id for (run_id,) in candidates if not db.exists(lacking, run_id)), None)


def backfilled_runs(db: Db, url: str) -> list[str]:
    """Newest first."""
    rows = db.tuples("SELECT run_id FROM imports WHERE file = ? AND bytes = 0 ORDER BY imported_at DESC", url)
    return [run_id for (run_id,) in rows]


def remember_backfill(db: Db, run_id: str, tally: ImportTally) -> None:
    db.execute(
        "INSERT INTO imports (run_id, file, format, bytes, imported_at, log_role) VALUES (?, ?, ?, 0, now(), ?)",
        *(run_id, tally.file, tally.format, LogRole.METRICS),
    )


def remember(db: Db, run_id: str, identity: Identity, tally: ImportTally, role: LogRole | None, salt_id: str) -> int:
    """Records the import. Call it before merging. Returns how many stored requests it deleted, which is 0 or 1.

    If the file's last import ended on a line with no newline, that line may have been cut short. Its request is
    deleted, so that the merge stores it again from the whole line.
    """
    db.execute(
        "INSERT INTO imports VALUES (?, ?, ?, ?, ?, ?, now(), ?, ?, ?, ?)",
        *(run_id, Path(tally.file).name, tally.format, identity.bytes, identity.sha256, tally.last_request_id),
        msgspec.json.encode(tally.read_with).decode(),
        role,
        salt_id,
        tally.hides_dead_streams,
    )
    if not (earlier := identity.last_import_into(run_id)) or earlier.unfinished_id is None:
        return 0
    sent_by_us = "late_ms IS NOT NULL AND (SELECT source FROM runs WHERE run_id = $1) != 'import'"
    staged_sent_us = (
        f"(SELECT coalesce(max(epoch_us(sent_at)), 0) FROM {tally.staged('requests')} WHERE request_id = $2)"
    )
    deleted: int = db.value(
        f"""DELETE FROM requests WHERE rowid = (
            SELECT arg_min(rowid, abs(epoch_us(sent_at) - {staged_sent_us})) FROM requests
            WHERE run_id = $1 AND (request_id = $2 OR starts_with(request_id, $2 || '~')) AND NOT ({sent_by_us}))""",
        run_id,
        earlier.unfinished_id,
    )
    return deleted
