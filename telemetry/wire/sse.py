"""Server-sent events, as the WHATWG standard gives them, wherever the bytes are split."""

MAX_EVENT_BYTES = 4 << 20
_BOM = b"\xef\xbb\xbf"


class EventTooLarge(ValueError):
    pass


class SseDecoder:
    """Returns each event's data, and whether it is an error event. `idle` means that nothing is half read."""

    __slots__ = ("_after_cr", "_data", "_first_line", "_is_error", "_line", "_size_bytes", "idle")

    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []
        self._size_bytes = 0
        self._after_cr = self._is_error = self.idle = False
        self._first_line = True

    def feed(self, chunk: bytes) -> list[tuple[bytes, bool]]:
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        *lines, rest = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += rest
        if lines and self._first_line:
            lines[0], self._first_line = lines[0].removeprefix(_BOM), False
        events = [event for line in lines if (event := self._take(line))]
        if self._size_bytes + len(self._line) > MAX_EVENT_BYTES:
            raise EventTooLarge(f"an event is over {MAX_EVENT_BYTES >> 20} MiB")
        self.idle = not (self._line or self._data or self._after_cr or self._is_error or self._first_line)
        return events

    def _take(self, line: bytes) -> tuple[bytes, bool] | None:
        if not line:
            event = (b"\n".join(self._data), self._is_error) if self._data else None
            self._data, self._size_bytes, self._is_error = [], 0, False
            return event
        name, _, value = line.partition(b":")
        if name in (b"data", b"error"):  # older llama.cpp builds send an `error:` field
            self._data.append(value.removeprefix(b" "))
            self._size_bytes += len(line) + 64  # a list entry costs memory too
        if name == b"error" or (name == b"event" and value.strip() == b"error"):
            self._is_error = True
        return None
