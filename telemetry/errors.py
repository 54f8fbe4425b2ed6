"""The errors that a user sees as one message and an exit status."""

import difflib
from collections.abc import Iterable


class TidegaugeError(Exception):
    exit_code = 3


class BadInput(TidegaugeError):
    """A flag, file or setting is wrong. The message names it, and says how to put it right."""

    exit_code = 2


class CannotMeasure(TidegaugeError):
    """The input was fine, but the target, the disk or the store was not."""


class StoreUnavailable(CannotMeasure):
    """The store is held or cannot be written. Journals are unaffected."""


def suggestion(word: str, known: Iterable[str]) -> str:
    choices = list(known)
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(choices[:20])}."


class AmbiguousDate(ValueError):
    """A date that could be day first or month first. Or a time whose zone is in doubt."""


class UnreadableFile(Exception):
    """A line lacks a field that every line needs. If most lines do, the file is refused with this reason."""
