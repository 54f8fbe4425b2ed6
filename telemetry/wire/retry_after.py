"""How long a server asks a refused client to stay away."""

import email.utils
import math

LONGEST_S = 3600.0


def retry_after_s(header: str | None, now_s: float) -> float | None:
    """The header holds seconds or a date. None if it holds neither."""
    try:
        seconds = float(header or "")
    except ValueError:
        try:
            seconds = email.utils.parsedate_to_datetime(header or "").timestamp() - now_s
        except (ValueError, OverflowError):
            return None
    return None if math.isnan(seconds) else min(max(seconds, 0), LONGEST_S)
