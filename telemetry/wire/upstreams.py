"""Which replica answered, as a proxy tells it."""

import functools
import re

UPSTREAM_HEADERS = ("x-upstream", "x-upstream-addr")  # these hold a list of addresses, and only a proxy sends them
BACKEND_HEADERS = (*UPSTREAM_HEADERS, "x-backend")


@functools.lru_cache(maxsize=256)
def backend_of(upstreams: str) -> str | None:
    """The replica that answered, from a list like nginx's `$upstream_addr`. A name with no port means none did."""
    last = re.split(r", | : ", upstreams)[-1].strip()
    return last[:200] if ":" in last else None
