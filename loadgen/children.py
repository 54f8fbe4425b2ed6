"""Child processes that never outlive the command: each ends when its standard input closes."""

import contextlib
import resource
import subprocess
import sys
from collections.abc import Iterator, Sequence

from telemetry.errors import BadInput

_SPARE_FILES = 64  # for what a process opens besides its users' sockets
_FILES_IF_UNLIMITED = 1 << 20
_MACOS_MOST_FILES = 24_576  # macOS refuses a higher limit
_EXIT_WITHIN_S = 3


def raise_file_limit(sockets: int = 0) -> None:
    """Raise the limit on open files as far as it goes, and refuse if `sockets` do not fit. Children inherit it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = _FILES_IF_UNLIMITED if hard == resource.RLIM_INFINITY else hard
    for wanted in (highest, _MACOS_MOST_FILES):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            break
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit != resource.RLIM_INFINITY and sockets and sockets + _SPARE_FILES > limit:
        raise BadInput(
            f"{sockets:,} users a worker need more open files than the limit of {limit:,}. "
            f"Raise it ('ulimit -n {sockets + _SPARE_FILES}', or LimitNOFILE under systemd), or add --workers."
        )


def spawn(module: str, *arguments: object, stdout: int, pass_fds: Sequence[int] = ()) -> "subprocess.Popen[bytes]":
    """A child that ends when its standard input closes, and so never outlives us."""
    # -P keeps the working folder, which may hold a telemetry.py, off the path.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=stdout,
        pass_fds=pass_fds,
        process_group=0,  # out of reach of Ctrl-C, even while it is importing
    )


def end_children(*children: "subprocess.Popen[bytes]") -> None:
    for child in children:
        with contextlib.suppress(OSError):
            assert child.stdin
            child.stdin.close()
    for child in children:
        try:
            child.wait(_EXIT_WITHIN_S)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()


@contextlib.contextmanager
def announcing_child(module: str, *arguments: object) -> Iterator[str]:
    """A server that lives as long as the block. Gives the line that it prints once it listens."""
    child = spawn(module, *arguments, stdout=subprocess.PIPE)
    try:
        assert child.stdout
        with child.stdout:
            yield child.stdout.readline().decode().strip()
    finally:
        end_children(child)


def send_line(child: "subprocess.Popen[bytes]", line: bytes) -> None:
    with contextlib.suppress(BrokenPipeError, ValueError):  # its death is noticed elsewhere
        assert child.stdin
        child.stdin.write(line + b"\n")
        child.stdin.flush()
