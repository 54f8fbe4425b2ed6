"""What a command says on standard error while it works."""

import errno
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from typing import TextIO, cast

from rich.control import Control
from rich.segment import ControlType

from reports.render.terminal import make_console, plain

_FIRST_LINE_AFTER_S = 1.0  # so that a quick command prints no progress
_LINE_EVERY_S = 5.0


def say(text: str, style: str = "") -> None:
    make_console(stderr=True).print(plain(text, style), soft_wrap=True)


class _ForgivingStream:
    """Drops what cannot be written."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno in (errno.EIO, errno.EPIPE):  # nobody will ever read it again
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
        return len(text)

    def flush(self) -> None:
        """There is nothing to do, since each write is flushed."""


@contextmanager
def outliving_the_terminal() -> Iterator[None]:
    """For a service: neither a closed SSH session nor a log that cannot be written ends it."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    out, err = (cast(TextIO, _ForgivingStream(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        yield


def clear_line() -> None:
    """Erases the terminal's last line, where another process may be showing its status."""
    if (console := make_console(stderr=True)).is_terminal:
        console.control(Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2)))


def warn(text: str) -> None:
    clear_line()
    say(f"Warning: {text}", "yellow")


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal; elsewhere, a line every few seconds."""
    console = make_console(stderr=True)
    due_s = time.monotonic() + _FIRST_LINE_AFTER_S

    def now_and_then(text: str) -> None:
        nonlocal due_s
        if time.monotonic() > due_s:
            due_s = time.monotonic() + _LINE_EVERY_S
            say(text)

    with console.status("") if console.is_terminal else nullcontext() as status:
        yield (lambda text: status.update(plain(text))) if status else now_and_then
