"""A person typing into the FPGA's page."""

import math
from collections.abc import Iterator
from random import Random

PAGE_DEBOUNCE_S = 0.02  # the page sends a frame only once no key has been pressed for this long
_PAUSE_SHARE = 0.08  # of words, before which the typist stops to think
_TYPO_SHARE = 0.03  # of keys, which are mistyped and then deleted


def keystrokes(text: str, key_gap_s: float, random: Random) -> Iterator[tuple[float, str]]:
    """The frames that the page would send: the wait before each, and its prompt."""
    edits = list(_edits(text, key_gap_s, random))
    waited_s = PAGE_DEBOUNCE_S
    for (gap_s, typed), (next_gap_s, _) in zip(edits, [*edits[1:], (math.inf, "")], strict=True):
        waited_s += gap_s
        if next_gap_s >= PAGE_DEBOUNCE_S and typed.strip():
            yield waited_s, typed.strip()
            waited_s = 0.0


def _edits(text: str, key_gap_s: float, random: Random) -> Iterator[tuple[float, str]]:
    def gap_s(keys: float = 1) -> float:
        return keys * key_gap_s * random.lognormvariate(0, 0.5)

    for length in range(len(text)):
        if random.random() < _TYPO_SHARE:
            yield gap_s(), text[:length] + random.choice("etaoinsr")
            yield gap_s(2), text[:length]
        pausing = text[length - 1 : length] == " " and random.random() < _PAUSE_SHARE
        yield gap_s(8 if pausing else 1), text[: length + 1]


def enter_gap_s(key_gap_s: float, random: Random) -> float:
    """From the last keystroke frame to Enter. The quickest typists press it before that frame is answered."""
    return 1.5 * key_gap_s * random.lognormvariate(0, 1.0)
