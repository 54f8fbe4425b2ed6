"""Standard input and other pipes, kept in a file for as long as they are needed, since a log is read more than once."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from telemetry.errors import BadInput

STANDARD_INPUT = "-"
MAX_PIPED_BYTES = 4 << 30


@contextlib.contextmanager
def as_plain_files(files: Sequence[str | Path]) -> Iterator[list[Path]]:
    """An error that names one of our copies is given the name that the user knows."""
    with tempfile.TemporaryDirectory() as folder:
        paths = []
        for number, file in enumerate(map(Path, files)):
            if str(file) == STANDARD_INPUT:
                if sys.stdin is None or sys.stdin.isatty():
                    raise BadInput(
                        "'-' reads standard input, but nothing is piped in. Try: docker logs NAME 2>&1 | ..."
                    )
                paths.append(_copy(sys.stdin.buffer, Path(folder, "stdin")))
            elif file.is_fifo():
                with file.open("rb") as pipe:
                    paths.append(_copy(pipe, Path(folder, f"pipe-{number + 1}")))
            else:
                paths.append(file)
        try:
            yield paths
        except BadInput as error:
            raise BadInput(str(error).replace(f"{folder}/", "")) from None


def _copy(pipe: IO[bytes], path: Path) -> Path:
    try:
        with path.open("ab") as copy:
            while block := pipe.read(1 << 20):
                if copy.tell() > MAX_PIPED_BYTES:
                    raise BadInput(f"Over {MAX_PIPED_BYTES >> 30} GiB was piped in, which is the limit. Use a file.")
                copy.write(block)
    except OSError as error:
        raise BadInput(f"Cannot keep what was piped in: {error.strerror}. Set TMPDIR to a folder with room.") from None
    return path
