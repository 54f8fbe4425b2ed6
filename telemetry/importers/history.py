"""Knowing a file again: it starts with the bytes of one imported before, whatever it is called now."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from telemetry.files.text import open_bytes
from telemetry.importers.staging import Account
from telemetry.store.db import Db, Row


@dataclass
class Identity:
    bytes: int
    sha256: str
    last_line_open: bool
    earlier: list[Row]  # rows of `imports`, newest first

    def is_unchanged_in(self, run_id: str) -> bool:
        return any(row["run_id"] == run_id and row["bytes"] == self.bytes for row in self.earlier)

    def read_with(self, run_id: str) -> dict[str, str]:
        """The flags that decided what its rows in that run are."""
        earlier = next((row["read_with"] for row in self.earlier if row["run_id"] == run_id), None)
        return msgspec.json.decode(earlier or "{}", type=dict[str, str])


def identify(db: Db, path: Path) -> Identity:
    known = db.rows("SELECT * EXCLUDE (imported_at) FROM imports WHERE bytes > 0 ORDER BY imported_at DESC")
    stops = sorted({row["bytes"] for row in known}, reverse=True)
    digest, size, tail, prefixes = hashlib.sha256(), 0, b"\n", set()
    with open_bytes(path) as file:
        while chunk := file.read(min(1 << 20, stops[-1] - size) if stops else 1 << 20):
            digest.update(chunk)
            size, tail = size + len(chunk), (tail + chunk[-2:]).rstrip(b"\0")[-1:]
            if stops and size == stops[-1]:
                prefixes.add((stops.pop(), digest.hexdigest()))
    earlier = [row for row in known if (row["bytes"], row["sha256"]) in prefixes]
    return Identity(size, digest.hexdigest(), tail not in b"\r\n", earlier)


def rewritten_run(db: Db, account: Account) -> str | None:
    """A Parquet file grows by being written anew. It is known by its name, and by holding all of a run's rows."""
    candidates = db.rows(
        "SELECT DISTINCT run_id FROM imports WHERE file = ? AND format = ?", Path(account.file).name, account.format
    )
    staged = account.staged("requests")
    lacking = f"FROM (FROM requests WHERE run_id = ?) ANTI JOIN {staged} USING (request_id, sent_at) LIMIT 1"
    return next((row["run_id"] for row in candidates if not db.first(lacking, row["run_id"])), None)


def remember(db: Db, run_id: str, identity: Identity, account: Account) -> int:
    """Call before merging. A row read from a line with no newline may have been cut short, so it is read again."""
    db.execute(
        "INSERT INTO imports VALUES (?, ?, ?, ?, ?, ?, now(), ?)",
        *(run_id, Path(account.file).name, account.format, identity.bytes, identity.sha256, account.last_request_id),
        msgspec.json.encode(account.read_with).decode(),
    )
    unfinished_id = next((row["unfinished_id"] for row in identity.earlier if row["run_id"] == run_id), None)
    if unfinished_id is None:
        return 0
    own = "late_ms IS NOT NULL AND (SELECT source FROM runs WHERE run_id = $1) != 'import'"
    now_at = f"(SELECT coalesce(max(epoch_us(sent_at)), 0) FROM {account.staged('requests')} WHERE request_id = $2)"
    deleted: int = db.value(
        f"""DELETE FROM requests WHERE rowid = (
            SELECT arg_min(rowid, abs(epoch_us(sent_at) - {now_at})) FROM requests
            WHERE run_id = $1 AND (request_id = $2 OR starts_with(request_id, $2 || '~')) AND NOT ({own}))""",
        run_id,
        unfinished_id,
    )
    return deleted
