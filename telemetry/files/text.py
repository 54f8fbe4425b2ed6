"""Text files: gzip, byte-order marks, Windows encodings and line ends."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from telemetry.errors import BadInput

MAX_LINE_CHARS = 4 << 20
MAX_SMALL_FILE_BYTES = 16 << 20
MAX_BLANK_LINES = 100_000  # in a row
MAX_GZIP_RATIO = 500  # a log of identical lines reaches 300, and blank lines 1,000
_GZIP_SLACK_BYTES = 8 << 10


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are not UTF-8 are Windows-1252, wherever in the file they are."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", errors="replace"), error.end


codecs.register_error("windows", _as_windows_text)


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
        # A log that was truncated under its writer starts with NULs, which say nothing of its encoding.
        yield io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4).lstrip(b"\0")), errors="windows")


@contextmanager
def open_bytes(path: Path) -> Iterator["io.BufferedReader[Any]"]:
    """Unzipped, if it is gzip."""
    try:
        with path.open("rb") as raw:
            stream = io.BufferedReader(_Unzipped(path, raw)) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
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


def raw_lines(path: Path) -> Iterator[str]:
    """Every line, with its newline if it has one."""
    blank_lines = 0
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARS:
                raise BadInput(f"{path}, line {number}: longer than the limit of {MAX_LINE_CHARS >> 20} MiB.")
            blank_lines = blank_lines + 1 if line.isspace() else 0
            if blank_lines > MAX_BLANK_LINES:
                raise BadInput(f"{path}, line {number}: over {MAX_BLANK_LINES:,} blank lines in a row. Remove them.")
            yield line


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that hold something, stripped."""
    for number, line in enumerate(raw_lines(path), 1):
        if line := line.strip().strip("\ufeff\x1a"):
            yield number, line


def read_small(path: Path) -> str:
    with open_text(path) as file:
        text = file.read(MAX_SMALL_FILE_BYTES + 1)
    if len(text) > MAX_SMALL_FILE_BYTES:
        raise BadInput(f"{path} is over the limit of {MAX_SMALL_FILE_BYTES >> 20} MiB for this kind of file.")
    return text
