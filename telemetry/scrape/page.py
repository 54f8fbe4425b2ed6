"""Reading our signals from an exporter's /metrics page, or from what Prometheus kept of one."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from telemetry.signals import SIGNALS, Signal, SignalKind

# SGLang repeats a figure for each rank of one engine.
_REPEATED_BY = ("tp_rank", "pp_rank", "moe_ep_rank")
# It also gives a gauge for each priority beside the total, so the largest of those is the total.
_GAUGE_REPEATED_BY = (*_REPEATED_BY, "priority")
_ONLY_WHERE = {"sglang_realtime_tokens_total": ("mode", "decode")}  # it counts prompts too


class Point(NamedTuple):
    labels: Mapping[str, str]
    value: float


Page = Mapping[str, list[Point]]  # by `plain_metric` names


def plain_metric(name: str) -> str:
    """Some servers and collectors write `vllm_` for `vllm:`."""
    return name.replace(":", "_")


def names_pattern(names: Iterable[str]) -> str:
    return "|".join(re.escape(name).replace(":", "[:_]") for name in dict.fromkeys(names))


SIGNAL_NAMES = names_pattern(name for signal in SIGNALS for name in (*signal.exporter_names, *signal.summed_names))
_NAMES = {signal: tuple(map(plain_metric, signal.exporter_names)) for signal in SIGNALS}


def read_page(text: str, names: str) -> Page:
    """A vLLM page has some 600 lines and the parser is slow, so it sees only those whose names match."""
    page = defaultdict(list)
    for name, rest in re.findall(rf"(?m)^({names})([{{ \t].*)", text):
        try:
            for family in text_string_to_metric_families(f"{name}{rest}".strip()):
                page[plain_metric(name)].append(Point(family.samples[0].labels, float(family.samples[0].value)))
        except (ValueError, IndexError):
            continue
    return dict(page)


def signals_in(page: Page) -> dict[Signal, float]:
    page = {name: _counted(name, points) for name, points in page.items()}
    values = {}
    for signal, names in _NAMES.items():
        if points := next(filter(None, map(page.get, names)), None):
            values[signal] = points[0].value if len(points) == 1 else signal.combine(_each_once(signal, points))
        elif (parts := [page.get(plain_metric(name), []) for name in signal.summed_names]) and all(parts):
            values[signal] = sum(signal.combine(_each_once(signal, points)) for points in parts)
    return {signal: value for signal, value in values.items() if math.isfinite(value)}


def _counted(name: str, points: list[Point]) -> list[Point]:
    label, wanted = _ONLY_WHERE.get(name, ("", None))
    return [point for point in points if point.labels.get(label) == wanted]


def _each_once(signal: Signal, points: list[Point]) -> list[float]:
    """The points' values, with only the largest of those that repeat one figure."""
    ignored = _GAUGE_REPEATED_BY if signal.kind is SignalKind.GAUGE else _REPEATED_BY
    parts = defaultdict(list)
    for labels, value in points:
        parts[frozenset(label for label in labels.items() if label[0] not in ignored)].append(value)
    return list(map(max, parts.values()))


def read_signals(text: str) -> dict[Signal, float]:
    return signals_in(read_page(text, SIGNAL_NAMES))
