"""Who may use our web pages. Another site's page in the user's browser may not."""

import base64
import contextlib
import hmac
import ipaddress
import os
from collections.abc import Callable
from urllib.parse import urlsplit

from telemetry.errors import BadInput

TOKEN_VARIABLE = "TIDEGAUGE_TOKEN"
SAFETY_HEADERS = {"X-Frame-Options": "DENY", "X-Content-Type-Options": "nosniff", "Referrer-Policy": "same-origin"}
CHALLENGE = {"WWW-Authenticate": 'Basic realm="tidegauge"'}
_SHORTEST_TOKEN_CHARS = 8


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def check_listening(host: str) -> None:
    if not is_loopback(host) and len(os.environ.get(TOKEN_VARIABLE, "")) < _SHORTEST_TOKEN_CHARS:
        raise BadInput(
            f"--host {host} lets others in, so it needs a password. "
            f"Set {TOKEN_VARIABLE} to {_SHORTEST_TOKEN_CHARS} or more characters."
        )


def refusal(header: Callable[[str], str | None]) -> tuple[int, str] | None:
    """The status and text to refuse a request with, given its headers."""
    host, origin, token = header("Host") or "", header("Origin"), os.environ.get(TOKEN_VARIABLE)
    try:
        host_name, origin_host = urlsplit(f"//{host}").hostname or "", urlsplit(origin or f"//{host}").netloc
    except ValueError:
        return 400, "The Host or Origin header is malformed."
    embedded = header("Sec-Fetch-Site") in ("cross-site", "same-site") and header("Sec-Fetch-Dest") != "document"
    if origin_host != host or embedded:
        return 403, "Requests from another site are refused."
    if token:
        given = _password(header("Authorization") or "")
        if hmac.compare_digest(given, token.encode()):
            return None
        return 401, f"The password is {TOKEN_VARIABLE}'s value."
    # A name that is not ours may have been pointed at 127.0.0.1 by another site.
    return None if is_loopback(host_name) else (403, "Open this page as 127.0.0.1 or localhost.")


def _password(authorization: str) -> bytes:
    scheme, _, value = authorization.partition(" ")
    with contextlib.suppress(ValueError):
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else value.encode()
    return b""
