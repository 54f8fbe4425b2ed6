"""A client that stops reading must not hold up the server's stream, or the server would seem to have frozen."""

from aiohttp import web

MOST_UNREAD_BYTES = 16 << 20  # far more than any reply of a model's
_FRAMING_BYTES = 64


def make_room_for_a_slow_reader(request: web.Request) -> None:
    if request.transport:
        request.transport.set_write_buffer_limits(MOST_UNREAD_BYTES)


def has_stopped_reading(request: web.Request, next_bytes: int) -> bool:
    """Whether the next write would have to wait for the client."""
    unread_bytes = request.transport.get_write_buffer_size() if request.transport else 0
    return unread_bytes + next_bytes + _FRAMING_BYTES > MOST_UNREAD_BYTES
