"""Durations, shares and times, as people write and read them."""

import math
import re
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from telemetry.errors import BadInput

_UNIT_S = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "sec": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
_PART = r"(\d+(?:\.\d+)?|\.\d+)\s*(us|ms|sec|s|min|m|h|d)\s*"
CHARS_PER_TOKEN = 4  # a guess, for text that nobody has counted
DAY_S = 86_400
_LONGEST_S = 3650 * DAY_S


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


def parse_share(text: str, flag: str) -> float:
    try:
        share = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        share = math.nan
    if not 0 < share < 1:
        raise BadInput(f"{flag}: write a percentage between 0 and 100, such as 5%.")
    return share


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


class Quotient(NamedTuple):
    part: float
    whole: float


def pooled(quotients: Sequence[Quotient]) -> float | None:
    return ratio(sum(each.part for each in quotients), sum(each.whole for each in quotients))


def to_ms(seconds: float) -> float:
    return round(seconds * 1000, 3)


def utc(epoch_s: float) -> datetime:
    return datetime.fromtimestamp(epoch_s, UTC)


def iso(epoch_s: float) -> str:
    return utc(epoch_s).isoformat()


class UnixClock:
    """Unix time that follows the monotonic clock, so that a stepped wall clock cannot reorder a run."""

    def __init__(self) -> None:
        self.offset_s = time.time() - time.monotonic()

    def now(self) -> float:
        return time.monotonic() + self.offset_s
