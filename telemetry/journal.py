"""Journals: append-only files beside the store, one JSON batch a line.

A run writes only here, so it never waits for the store's lock. Each file has one writer, which holds
an advisory lock on it for as long as it lives; an unlocked file will never grow again.
"""

import fcntl
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec

from telemetry.errors import BadInput, CannotMeasure
from telemetry.records import Batch

FORMAT = 1
MAIN = "main"  # the writer whose death ends the run
SYNC_EVERY_S = 1.0
_decode = msgspec.json.Decoder(Batch).decode


def journal_folder(store: Path) -> Path:
    return Path(f"{store.resolve()}.journal")


def journal_path(store: Path, run_id: str, writer: str = MAIN) -> Path:
    return journal_folder(store) / f"{run_id}.{writer}.jsonl"


def journals_by_run(store: Path) -> dict[str, list[Path]]:
    runs = defaultdict(list)
    for path in sorted(journal_folder(store).glob("*.*.jsonl")):
        runs[path.name.split(".")[0]].append(path)
    return dict(runs)


def is_live(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


class JournalWriter:
    def __init__(self, path: Path, first: Batch) -> None:
        self.path = path
        self._size = 0
        self._synced_at = time.monotonic()
        # Locked before it gets its name, so that no loader takes it for a dead run's.
        draft = path.with_suffix(".new")
        try:
            path.parent.mkdir(exist_ok=True)
            self._fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise self._failure(error) from None
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX)
            self.append(msgspec.structs.replace(first, format=FORMAT))
            draft.rename(path)
        finally:
            draft.unlink(missing_ok=True)

    def append(self, batch: Batch) -> None:
        self.append_encoded(msgspec.json.encode(batch))

    def append_encoded(self, batch: bytes) -> None:
        """Write one whole line, or raise and leave the file as it was."""
        rest = memoryview(batch + b"\n")
        try:
            while rest:
                rest = rest[os.write(self._fd, rest) :]
            if time.monotonic() - self._synced_at > SYNC_EVERY_S:
                os.fsync(self._fd)
                self._synced_at = time.monotonic()
        except OSError as error:
            os.ftruncate(self._fd, self._size)
            raise self._failure(error) from None
        self._size += len(batch) + 1

    def close(self) -> None:
        os.close(self._fd)

    def _failure(self, error: OSError) -> CannotMeasure:
        return CannotMeasure(
            f"Cannot write the journal in {self.path.parent}: {error.strerror}. "
            "Free some disk space, or choose another place with --store."
        )


class JournalReader:
    """Follows a journal from a byte offset. A line without its newline is left for later."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.offset = offset
        self.damaged_lines = 0
        self.torn = False

    def batches(self) -> Iterator[Batch]:
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            return
        with file:
            file.seek(self.offset)
            for line in file:
                self.torn = not line.endswith(b"\n")
                if self.torn:
                    return
                if self.offset == 0:
                    self._check_format(line)
                self.offset += len(line)
                try:
                    batch = _decode(line)
                except (ValueError, RecursionError):
                    self.damaged_lines += 1
                else:
                    yield batch

    def _check_format(self, line: bytes) -> None:
        try:
            version = msgspec.json.decode(line, type=_Head).format
        except (ValueError, RecursionError):
            return
        if version > FORMAT:
            raise BadInput(f"{self.path} was written by a newer tidegauge. Upgrade tidegauge to read it.")


class _Head(msgspec.Struct):
    format: int = FORMAT
