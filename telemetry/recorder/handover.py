"""A listening socket that outlives its recorder, so that a restart refuses no client.

Either systemd holds it, or the recorder that is running hands it to the next. Each recorder waits for that at a Unix
socket in the journals' folder. It gives up the port only once its successor says that it is serving, so a successor
that fails to start costs nothing.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from telemetry.errors import BadInput, CannotMeasure
from telemetry.journal import journal_folder
from telemetry.serving import Listener

_FIRST_SYSTEMD_DESCRIPTOR = 3
_ANSWER_WITHIN_S = 10  # for the running recorder to send its sockets
_SERVING_WITHIN_S = 60  # for its successor to say that it is serving
_MOST_BYTES = 4096  # in one message
_MOST_SOCKETS = 16
_SERVING = b"serving"


class Identity(msgspec.Struct):
    """Two releases exchange this, so it only ever gains fields with defaults."""

    host: str
    name: str | None
    target: str | None

    def is_restart_of(self, other: "Identity") -> bool:
        return self.host == other.host and (self.target == other.target or bool(self.name and self.name == other.name))


def sockets_from_systemd() -> list[socket.socket]:
    if os.environ.pop("LISTEN_PID", None) != str(os.getpid()):
        return []
    count = int(os.environ.pop("LISTEN_FDS", 0))
    return [socket.socket(fileno=_FIRST_SYSTEMD_DESCRIPTOR + index) for index in range(count)]


class Handover:
    def __init__(self, store: Path, identity: Identity) -> None:
        self._folder, self._identity = journal_folder(store), identity
        self._predecessor: socket.socket | None = None

    def _path(self, port: int) -> Path:
        return self._folder / f"port-{self._identity.host.replace('/', '')}-{port}.sock"

    def take_sockets(self, port: int) -> list[socket.socket]:
        """Those of the recorder that listens there, if one does. It goes on serving too, until `say_serving`."""
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(_ANSWER_WITHIN_S)
        try:
            with _short_name(self._path(port)) as name:
                connection.connect(name)
        except OSError:
            connection.close()
            return []
        try:
            connection.sendall(msgspec.json.encode(self._identity))
            _, descriptors, _, _ = socket.recv_fds(connection, _MOST_BYTES, _MOST_SOCKETS)
        except OSError:
            connection.close()
            raise CannotMeasure(f"The recorder on port {port} did not hand it over. Stop it, and try again.") from None
        if not descriptors:
            connection.close()
            raise BadInput(
                f"Another recording is using port {port}. To take its place, give its --name or its --target. "
                "Otherwise choose another --port."
            )
        self._predecessor = connection
        return [socket.socket(fileno=descriptor) for descriptor in descriptors]

    def say_serving(self) -> None:
        if self._predecessor:
            with self._predecessor, contextlib.suppress(OSError):  # it may have been stopped meanwhile
                self._predecessor.sendall(_SERVING)

    @contextlib.contextmanager
    def offered(self, listener: Listener, taken_over: Callable[[], None]) -> Iterator[None]:
        path = self._path(listener.port)
        draft = path.with_name(f"{os.getpid()}.sock")
        with socket.socket(socket.AF_UNIX) as control:
            try:
                draft.unlink(missing_ok=True)
                with _short_name(draft) as name:
                    control.bind(name)
                draft.chmod(0o600)  # whoever can connect can have the port
                control.listen()
                own = draft.replace(path).stat()
            except OSError as error:
                raise CannotMeasure(f"Cannot make {path}: {error.strerror}. Choose another --store.") from None
            control.setblocking(False)
            waiting = asyncio.create_task(self._await_successor(control, listener, taken_over))
            try:
                yield
            finally:
                waiting.cancel()
                asyncio.get_running_loop().remove_reader(control)
                with contextlib.suppress(OSError):
                    if os.path.samestat(own, path.stat()):  # or it is the successor's by now
                        path.unlink()

    async def _await_successor(
        self, control: socket.socket, listener: Listener, taken_over: Callable[[], None]
    ) -> None:
        loop = asyncio.get_running_loop()
        while True:
            connection, _ = await loop.sock_accept(control)
            with connection, contextlib.suppress(OSError, msgspec.DecodeError):
                async with asyncio.timeout(_SERVING_WITHIN_S):
                    successor = msgspec.json.decode(await loop.sock_recv(connection, _MOST_BYTES), type=Identity)
                    if successor.is_restart_of(self._identity):
                        socket.send_fds(connection, [b"sockets"], listener.descriptors)
                        if await loop.sock_recv(connection, _MOST_BYTES) == _SERVING:
                            return taken_over()


@contextlib.contextmanager
def _short_name(path: Path) -> Iterator[str]:
    """A Unix socket's path may have only about 100 bytes, so it is given from within its folder."""
    with contextlib.chdir(path.parent):
        yield path.name
