"""Journals: append-only files beside the store, one JSON batch a line.

A run writes only here, so it never waits for the store's lock. Each file has one writer, which holds
an advisory lock on it for as long as it lives; an unlocked file will never grow again.

A writer may replace its file with one that lacks the lines already in the store. The new first line says how many bytes
are gone. Offsets count from the journal's true start, so a trim moves none.
"""

import fcntl
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from telemetry.errors import BadInput, CannotMeasure
from telemetry.records import Batch, Trimmed

FORMAT = 3
MAIN = "main"  # the writer whose death ends the run
SCRAPER = "scraper"
ALERTS = "alerts"  # the writer that follows the others, and announces incidents
SYNC_EVERY_S = 1.0
_decode = msgspec.json.Decoder(Batch).decode


def journal_folder(store: Path) -> Path:
    return Path(f"{store.resolve()}.journal")


def journal_path(store: Path, run_id: str, writer: str = MAIN) -> Path:
    return journal_folder(store) / journal_name(run_id, writer)


def store_of(journal: Path) -> Path:
    return journal.parent.with_suffix("")


def journal_name(run_id: str, writer: str) -> str:
    return f"{run_id}.{writer}.jsonl"


def journals_by_run(store: Path) -> dict[str, list[Path]]:
    runs = defaultdict(list)
    for path in sorted(journal_folder(store).glob("*.*.jsonl")):
        runs[path.name.split(".")[0]].append(path)
    return dict(runs)


def note_loaded(path: Path, offset: int) -> None:
    """Tells a journal's writer how much of it the store has committed."""
    with suppress(OSError):  # it is then trimmed after a later load
        path.with_suffix(".loaded").write_text(f"{offset}\n")


def loaded_offset(path: Path) -> int:
    """A note that is half written reads as less than was loaded, never as more."""
    try:
        return int(path.with_suffix(".loaded").read_text())
    except (OSError, ValueError):
        return 0


def remove_journal(path: Path) -> None:
    for suffix in (".loaded", ".new", ".behind", ".jsonl"):
        path.with_suffix(suffix).unlink(missing_ok=True)


def is_behind(path: Path) -> bool:
    """Whether its writer has rows that it cannot write. The mark is an empty file, which a full disk still takes."""
    return path.with_suffix(".behind").exists()


def is_live(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            # The file that we opened is also unlocked when its writer has just replaced it.
            return not os.path.samestat(os.fstat(file.fileno()), path.stat())
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


class JournalWriter:
    def __init__(self, path: Path, first: Batch) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._synced_at = time.monotonic()
        try:
            path.parent.mkdir(exist_ok=True)
        except OSError as error:
            raise self._failure(error) from None
        head = msgspec.json.encode(msgspec.structs.replace(first, format=FORMAT)) + b"\n"
        self._fd = self._publish(head)
        self.size = len(head)  # the offset of its end, which counts the trimmed bytes too
        self.is_behind = False
        self._shift_bytes = 0  # subtracted from an offset, it gives the position in the trimmed file

    def append(self, batch: Batch) -> None:
        self.append_encoded(msgspec.json.encode(batch))

    def append_encoded(self, batch: bytes) -> None:
        """Write one whole line, or raise and leave the file as it was."""
        with self._lock:
            try:
                _write_all(self._fd, batch + b"\n")
                if time.monotonic() - self._synced_at > SYNC_EVERY_S:
                    os.fsync(self._fd)
                    self._synced_at = time.monotonic()
            except OSError as error:
                os.ftruncate(self._fd, self.size - self._shift_bytes)
                raise self._failure(error) from None
            self.size += len(batch) + 1

    def mark_behind(self, is_behind: bool) -> None:
        if is_behind != self.is_behind:
            self.is_behind, mark = is_behind, self.path.with_suffix(".behind")
            with suppress(OSError):
                if is_behind:
                    mark.touch()
                else:
                    mark.unlink()

    def replace_start(self, first: Batch, trimmed: Trimmed) -> None:
        """Put one line in place of the first `trimmed.size_bytes`, or raise and leave the file as it was."""
        head = msgspec.json.encode(msgspec.structs.replace(first, format=FORMAT, trimmed=trimmed)) + b"\n"
        with self._lock:
            rest = os.pread(self._fd, self.size - trimmed.size_bytes, trimmed.size_bytes - self._shift_bytes)
            earlier_fd, self._fd = self._fd, self._publish(head + rest, sync=True)
            self._shift_bytes = trimmed.size_bytes - len(head)
            os.close(earlier_fd)

    def close(self) -> None:
        os.close(self._fd)

    def _publish(self, content: bytes, sync: bool = False) -> int:
        """The file is locked before it gets its name, so that no loader takes it for a dead run's."""
        draft, fd = self.path.with_suffix(".new"), None
        try:
            fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666)
            fcntl.flock(fd, fcntl.LOCK_EX)
            _write_all(fd, content)
            if sync:
                os.fsync(fd)
            draft.rename(self.path)
        except OSError as error:
            if fd is not None:
                os.close(fd)
                draft.unlink(missing_ok=True)
            raise self._failure(error) from None
        return fd

    def _failure(self, error: OSError) -> CannotMeasure:
        return CannotMeasure(
            f"Cannot write the journal in {self.path.parent}: {error.strerror}. "
            "Free some disk space, or choose another place with --store."
        )


def _write_all(fd: int, content: bytes) -> None:
    rest = memoryview(content)
    while rest:
        rest = rest[os.write(fd, rest) :]


class JournalReader:
    """Follows a journal from an offset. A line without its newline is left for later.

    A batch with `trimmed` is given only if lines were trimmed before this reader came to them.
    """

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.offset = offset
        self.format = FORMAT
        self.damaged_lines = 0
        self.torn_bytes = 0

    def batches(self) -> Iterator[Batch]:
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            return
        with file:
            first_line, place = file.readline(), self.offset
            if (head := self._head(first_line)) and head.trimmed:
                if self.offset < head.trimmed.size_bytes:
                    self.offset = head.trimmed.size_bytes
                    yield head
                place = self.offset - head.trimmed.size_bytes + len(first_line)
            file.seek(place)
            self.torn_bytes = 0
            for line in file:
                if not line.endswith(b"\n"):
                    self.torn_bytes = len(line)
                    return
                self.offset += len(line)
                try:
                    batch = _decode(line)
                except (ValueError, RecursionError):
                    self.damaged_lines += 1
                else:
                    yield batch

    def _head(self, line: bytes) -> Batch | None:
        try:
            head = msgspec.json.decode(line, type=_Head)
            self.format = head.format
            if head.format <= FORMAT:
                return _decode(line) if head.trimmed else None
        except (ValueError, RecursionError):
            return None
        raise BadInput(f"{self.path} was written by a newer tidegauge. Upgrade tidegauge to read it.")


class _Head(msgspec.Struct):
    format: int = FORMAT
    trimmed: Trimmed | None = None
