"""Figures as people read them. What is not known says so."""

import re
from collections.abc import Callable, Sequence
from datetime import datetime

from telemetry.units import utc

UNKNOWN = "unknown"
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_SHOWN_UNDER_S = 120


def printable(text: object) -> str:
    """Without the control characters that could steer a terminal or reorder a line."""
    return _CONTROL.sub("\ufffd", str(text))


def number(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}"


def ms(value_ms: float | None) -> str:
    if value_ms is None:
        return UNKNOWN
    return f"{number(value_ms)} ms" if abs(value_ms) < 1000 else f"{number(value_ms / 1000)} s"


def span(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds < _SECONDS_SHOWN_UNDER_S:
        return f"{seconds:.1f} s".replace(".0 ", " ")
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def percent(share: float | None) -> str:
    """Never rounds a little to none, or nearly all to all."""
    if share is None:
        return UNKNOWN
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "under 0.1%" if share < 0.5 else "over 99.9%"
    return f"{share:.1%}".replace(".0%", "%")


def count(amount: float | None, noun: str) -> str:
    return f"{number(amount)} {noun}{'' if amount == 1 else 's'}"


def moment(when: float | datetime, form: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return (when if isinstance(when, datetime) else utc(when)).strftime(form)


def clock(when: float | datetime) -> str:
    return moment(when, "%H:%M:%S")


def clock_within(start_s: float, end_s: float) -> Callable[[float | datetime], str]:
    """How to write the times of a span. They carry their date if it crosses midnight."""
    if utc(start_s).date() == utc(end_s).date():
        return clock
    return lambda when: moment(when, "%b %d %H:%M:%S")


def capitalised(clause: str) -> str:
    """Names of machines and programs keep their own spelling."""
    is_a_word = clause.split()[0].rstrip(",").replace("'", "").isalpha() and not clause.startswith("nginx")
    return clause[0].upper() + clause[1:] if is_a_word else clause


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))
