"""Durations and times, as people write and read them."""

import math
import re
import time
from datetime import UTC, datetime

from telemetry.errors import BadInput

_UNIT_S = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "sec": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
_PART = r"(\d+(?:\.\d+)?|\.\d+)\s*(us|ms|sec|s|min|m|h|d)\s*"
_LONGEST_S = 3650 * 86400


def parse_duration_s(value: str | float, flag: str) -> float:
    """Read `30s`, `1h30m` or a bare number of seconds."""
    text = str(value).strip().lower()
    try:
        seconds = float(text)
    except ValueError:
        whole = len(text) < 64 and re.fullmatch(f"({_PART})+", text)
        seconds = sum(float(n) * _UNIT_S[unit] for n, unit in re.findall(_PART, text)) if whole else math.nan
    if not 0 <= seconds <= _LONGEST_S:
        raise BadInput(f"{flag}: '{value}' is not a duration. Write it like 500ms, 30s, 5m or 1h30m.")
    return seconds


def to_ms(seconds: float) -> float:
    return round(seconds * 1000, 3)


def iso(epoch_s: float) -> str:
    return datetime.fromtimestamp(epoch_s, UTC).isoformat()


def from_iso(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


class Timeline:
    """Unix time that follows the monotonic clock, so that a stepped wall clock cannot reorder a run."""

    def __init__(self) -> None:
        self.offset_s = time.time() - time.monotonic()

    def now(self) -> float:
        return time.monotonic() + self.offset_s
