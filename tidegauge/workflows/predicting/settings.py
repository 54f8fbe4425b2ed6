"""`--was` and `--set`."""

import itertools
import math
from collections.abc import Mapping, Sequence

import msgspec

from perfmodel.settings import Routing, Server, Settings
from telemetry.errors import BadInput, suggestion

MOST_SETTINGS = 64
_RANGES = {
    "max_seqs": (1, 4096),
    "token_budget": (16, 10_000_000),
    "long_prefill_tokens": (0, 10_000_000),
    "kv_tokens": (16, 10**10),
    "replicas": (1, 256),
}
_WORDS: dict[str, Mapping[str, object]] = {
    "routing": {routing.value: routing for routing in Routing},
    "prefix_cache": {"on": True, "off": False},
    "server": {server.value: server for server in (Server.VLLM, Server.LLAMA_CPP)},
}
_ONLY_WAS = ("server",)  # --set cannot change it, since the fitted costs hold only for the server that was measured
_LACKING = {
    Server.LLAMA_CPP: ("long_prefill_tokens",),
    Server.FPGA: ("token_budget", "long_prefill_tokens", "kv_tokens", "prefix_cache"),
}


def parse_was(texts: Sequence[str]) -> dict[str, object]:
    found = _parse(texts, "--was", [*_RANGES, *_WORDS])
    if several := [key for key, values in found.items() if len(values) > 1]:
        raise BadInput(f"--was {several[0]}: give the one value that the fitted runs had. --set takes several.")
    return {key: values[0] for key, values in found.items()}


def parse_set(texts: Sequence[str]) -> dict[str, list[object]]:
    found = _parse(texts, "--set", [key for key in (*_RANGES, *_WORDS) if key not in _ONLY_WAS])
    if math.prod(map(len, found.values())) > MOST_SETTINGS:
        raise BadInput(f"--set makes over {MOST_SETTINGS} combinations, which is the limit. Give fewer values.")
    return found


def each_setting(usual: Settings, changes: Mapping[str, Sequence[object]]) -> list[Settings]:
    if lacking := [key for key in changes if key in _LACKING.get(usual.server, ())]:
        raise BadInput(f"--set {lacking[0]}: the {usual.server} server has no such setting. Leave it out.")
    combinations = (dict(zip(changes, values, strict=True)) for values in itertools.product(*changes.values()))
    return [msgspec.structs.replace(usual, **values) for values in combinations]


def _parse(texts: Sequence[str], flag: str, keys: Sequence[str]) -> dict[str, list[object]]:
    found: dict[str, list[object]] = {}
    for text in texts:
        key, has_value, values = (part.strip().lower() for part in text.partition("="))
        key = key.replace("-", "_")
        if not has_value:
            raise BadInput(f"{flag} '{text}': write it as KEY=VALUE, such as max_seqs=12.")
        if key not in keys:
            raise BadInput(f"{flag}: there is no setting '{key}'. {suggestion(key, keys)}")
        parsed = [_value(key, value.strip(), flag) for value in values.split(",")]
        found[key] = list(dict.fromkeys([*found.get(key, []), *parsed]))
    return found


def _value(key: str, text: str, flag: str) -> object:
    if words := _WORDS.get(key):
        if (word := text.replace("-", "_")) not in words:
            raise BadInput(f"{flag} {key}: '{text}' is not one of {', '.join(words)}.")
        return words[word]
    low, high = _RANGES[key]
    if not (text.isdecimal() and len(text) < 12 and low <= int(text) <= high and text == str(int(text))):
        raise BadInput(f"{flag} {key}: '{text}' must be a whole number from {low} to {high}, with no thousands marks.")
    return int(text)
