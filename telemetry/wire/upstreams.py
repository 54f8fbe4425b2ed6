"""Which replica answered, as a proxy tells it."""

import functools
import re
from urllib.parse import urlsplit

UPSTREAM_HEADERS = ("x-upstream", "x-upstream-addr")  # these hold a list of addresses, and only a proxy sends them
BACKEND_HEADERS = (*UPSTREAM_HEADERS, "x-backend", "x-litellm-model-api-base")
_MOST_ADDRESS_CHARS = 200


@functools.lru_cache(maxsize=256)
def backend_of(upstreams: str) -> str | None:
    """The replica that answered, from a list like nginx's `$upstream_addr`. A name with no port means none did."""
    last = re.split(r", | : ", upstreams)[-1].strip()
    if "://" in last:
        return address_in(last)
    return last[:_MOST_ADDRESS_CHARS] if ":" in last else None


@functools.lru_cache(maxsize=256)
def address_in(url: str) -> str | None:
    """HOST:PORT, without any password or path."""
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return None
    host = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname
    return f"{host}:{port}"[:_MOST_ADDRESS_CHARS] if host else None
