"""Text files: gzip, byte-order marks, Windows encodings and line ends."""

import collections
import functools
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from telemetry.errors import BadInput

MAX_LINE_BYTES = 4 << 20
MAX_SMALL_FILE_BYTES = 16 << 20
MAX_BLANK_LINES = 100_000  # in a row
MAX_GZIP_RATIO = 500  # a log of identical lines reaches 300, and blank lines 1,000
GZIP_MAGIC = b"\x1f\x8b"
_GZIP_SLACK_BYTES = 8 << 10  # so that a small file is never refused for its ratio
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "cp1252"]
_SAMPLE_BYTES = 64 << 10


class _Unzipped(io.RawIOBase):
    def __init__(self, path: Path, zipped: IO[bytes]) -> None:
        self._path, self._zipped, self._file = path, zipped, gzip.GzipFile(fileobj=zipped)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._file.tell() > MAX_GZIP_RATIO * (self._zipped.tell() + _GZIP_SLACK_BYTES):
            raise BadInput(
                f"{self._path} unzips to over {MAX_GZIP_RATIO} times its size, which is the limit. "
                "If it is the right file, unzip it first."
            )
        return self._file.readinto(buffer)


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    with open_bytes(path) as stream:
        status = path.stat()
        yield io.TextIOWrapper(stream, _encoding(path, status.st_size, status.st_mtime_ns), errors="replace")


@functools.lru_cache(maxsize=16)
def _encoding(path: Path, *_version: int) -> str:
    """Judged by the first lines that are not plain ASCII, wherever they are. `_version` only keys the cache."""
    with open_bytes(path) as file:
        samples = iter(lambda: file.read(_SAMPLE_BYTES) + file.readline(MAX_LINE_BYTES), b"")
        until_blank = itertools.takewhile(bytes.strip, samples)
        # In UTF-16 even ASCII text has a NUL beside each newline.
        sample = next((one for one in until_blank if not one.isascii() or b"\n\0" in one), None)
    if sample is None:
        return "utf_8"
    from charset_normalizer import from_bytes  # slow to import

    # A log that was truncated under its writer starts with NULs, which say nothing of its encoding.
    whole_lines = sample.lstrip(b"\0").rpartition(b"\n")[0] or sample.lstrip(b"\0")
    found = from_bytes(whole_lines, cp_isolation=_ENCODINGS, threshold=0.5, preemptive_behaviour=False)
    best = found.best()
    # Any UTF-8 is also valid Windows-1252, and a short one may look tidier that way.
    return "utf_8_sig" if best is None or any(match.encoding == "utf_8" for match in found) else best.encoding


@contextmanager
def open_bytes(path: Path) -> Iterator["io.BufferedReader[Any]"]:
    """Unzipped, if it is gzip."""
    try:
        with path.open("rb") as raw:
            stream = io.BufferedReader(_Unzipped(path, raw)) if raw.peek(2)[:2] == GZIP_MAGIC else raw
            head = stream.peek(64)
            if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                raise BadInput(f"{path} is a workbook or a zip archive. Save it as CSV, or unpack it.")
            if head.startswith(b"version https://git-lfs"):
                raise BadInput(f"{path} is a Git LFS pointer, not the data. Fetch it with 'git lfs pull'.")
            yield stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadInput(f"{path} is a damaged or unfinished gzip file ({error}). Copy it again.") from None
    except FileNotFoundError:
        raise BadInput(f"There is no file {path}. Check the path.") from None
    except (IsADirectoryError, PermissionError) as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None


def raw_lines(path: Path, most_bytes: int = MAX_LINE_BYTES) -> Iterator[str]:
    """Every line, with its newline if it has one."""
    blank_lines = 0
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(most_bytes + 1), ""), 1):
            if _is_too_long(line, most_bytes):
                raise BadInput(f"{path}, line {number}: longer than the limit of {most_bytes >> 20} MiB.")
            blank_lines = blank_lines + 1 if line.isspace() else 0
            if blank_lines > MAX_BLANK_LINES:
                raise BadInput(f"{path}, line {number}: over {MAX_BLANK_LINES:,} blank lines in a row. Remove them.")
            yield line


def text_blocks(path: Path) -> Iterator[tuple[int, str]]:
    """Blocks of whole lines without their last newline, each after the number of lines that came before it.

    It keeps to the limits of `raw_lines`.
    """
    before = 0
    with open_text(path) as file:
        while block := file.read(MAX_LINE_BYTES) + file.readline(MAX_LINE_BYTES + 1):
            block = block.removesuffix("\n")
            last_line = block.rpartition("\n")[2]  # the only one that can be too long
            if _is_too_long(last_line, MAX_LINE_BYTES) or "\n" * MAX_BLANK_LINES in block or block.isspace():
                collections.deque(raw_lines(path), 0)  # reads it all, to raise the error that names the line
            yield before, block
            before += block.count("\n") + 1


def _is_too_long(text: str, most_bytes: int) -> bool:
    return len(text if text.isascii() else text.encode(errors="replace")) > most_bytes


def stripped(line: str) -> str:
    return line.strip().strip("\ufeff\x1a")


def numbered_lines(path: Path, most_bytes: int = MAX_LINE_BYTES) -> Iterator[tuple[int, str]]:
    """The lines that hold something, stripped."""
    for number, line in enumerate(raw_lines(path, most_bytes), 1):
        if line := stripped(line):
            yield number, line


def read_small(path: Path, most_bytes: int = MAX_SMALL_FILE_BYTES) -> str:
    """It is measured first, so that one that is too large is never held."""
    with open_bytes(path) as stream:
        sizes = itertools.accumulate(map(len, iter(lambda: stream.read(1 << 20), b"")))
        if any(size > most_bytes for size in sizes):
            raise BadInput(f"{path} is over the limit of {most_bytes >> 20} MiB for this kind of file.")
    with open_text(path) as file:
        return file.read()
