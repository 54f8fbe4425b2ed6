"""A reply that is no text: tokens drawn at random from the vocabulary, or bytes that make no characters.

Random tokens change script from one to the next. Sound text in many languages changes script as well, but it puts a
line, a comma or a quote between two of them, and only Latin runs straight on into others. So the sign is many bare
joints between scripts. A jumble that stays within one script shows only in `tidegauge check`'s answers.
"""

import itertools
import re

from telemetry.wire.flaws.exchange import Exchange

_SEARCHED_CHARS = 2000  # at the end, since a garbling model does not recover
_LATIN, _GREEK, _EAST_ASIAN = "latin", "greek", "east_asian"
_SCRIPTS = {
    _LATIN: "A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f\u1e00-\u1eff",
    _GREEK: "\u0370-\u03ff",
    "cyrillic": "\u0400-\u052f",
    "armenian": "\u0531-\u0587",
    "hebrew": "\u0591-\u05f2",
    "arabic": "\u0620-\u06ff",
    "indic": "\u0900-\u0963\u0966-\u0dff",
    "thai": "\u0e00-\u0eff",
    "georgian": "\u10a0-\u10ff",
    _EAST_ASIAN: "\u3041-\u30fa\u3400-\u9fff",
    "hangul": "\uac00-\ud7a3",
}
_ANY_BUT_LATIN = {name: re.compile(f"[{letters}]") for name, letters in _SCRIPTS.items() if name != _LATIN}
_RUN = re.compile("|".join(f"(?P<{name}>[{letters}]+)" for name, letters in _SCRIPTS.items()))
_TAKE_LATIN_UNSPACED = (_EAST_ASIAN, "hangul", "thai", _GREEK)
_FEWEST_OTHER_SCRIPTS = 2  # besides Latin
# A jumble has at least this many odd joints: in all, for each script in it, and for each run of one script's letters.
_FEWEST_JOINTS = 6
_JOINTS_A_SCRIPT = 1.5
_JOINTS_A_RUN = 0.08
# Control characters and replacement marks, without those that sound text holds, such as tabs and a terminal's escapes.
_DEBRIS = re.compile("[\x00-\x06\x0e-\x1a\x1c-\x1f\ufffd]+")
_FEWEST_DEBRIS = 6  # characters
_DEBRIS_SHARE = 0.04  # of the text


def is_found(exchange: Exchange) -> bool:
    text = (exchange.content or exchange.reasoning)[-_SEARCHED_CHARS:]
    if text.isascii() and text.isprintable():
        return False
    if exchange.has_split_characters:
        text = text.replace("\ufffd", "")
    return _has_debris(exchange, text) or (not text.isascii() and _mixes_scripts(exchange, text))


def _has_debris(exchange: Exchange, text: str) -> bool:
    found = _DEBRIS.findall(text)
    is_much = sum(map(len, found)) >= max(_FEWEST_DEBRIS, _DEBRIS_SHARE * len(text))
    return is_much and not any(map(_DEBRIS.search, exchange.prompt_texts()))


def _mixes_scripts(exchange: Exchange, text: str) -> bool:
    scripts = [letter for letter in _ANY_BUT_LATIN.values() if letter.search(text)]
    if len(scripts) < _FEWEST_OTHER_SCRIPTS:
        return False
    runs = list(_RUN.finditer(text))
    joints = [frozenset((a.lastgroup, b.lastgroup)) for a, b in itertools.pairwise(runs) if _is_odd_joint(text, a, b)]
    fewest = max(_FEWEST_JOINTS, _JOINTS_A_SCRIPT * len(scripts), _JOINTS_A_RUN * len(runs))
    # Two languages side by side, as in a glossary, always make the same joint.
    if len(joints) < fewest or len(set(joints)) < _FEWEST_OTHER_SCRIPTS:
        return False
    return not all(any(map(letter.search, exchange.prompt_texts())) for letter in scripts)


def _is_odd_joint(text: str, first: re.Match[str], second: re.Match[str]) -> bool:
    scripts, between = {first.lastgroup, second.lastgroup}, text[first.end() : second.start()]
    if len(scripts) == 1 or between not in ("", " ") or scripts == {_EAST_ASIAN, "hangul"}:
        return False
    if _LATIN in scripts:
        return not between and scripts.isdisjoint(_TAKE_LATIN_UNSPACED)
    return _GREEK not in scripts or not between  # a formula's letters stand in any text
