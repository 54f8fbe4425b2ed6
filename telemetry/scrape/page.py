"""Reading our signals from an exporter's /metrics page."""

import math
import re
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

from telemetry.signals import SIGNALS, Signal

# A vLLM page has some 600 lines and the parser is slow, so it sees only ours.
_NAMES = "|".join(re.escape(name) for signal in SIGNALS for name in signal.exporter_names)
_WANTED = re.compile(rf"^({_NAMES})([{{ \t].*)", re.MULTILINE)


def read_signals(page: str) -> dict[Signal, float]:
    series = defaultdict(list)
    for name, rest in _WANTED.findall(page):
        try:
            for family in text_string_to_metric_families(f"{name}{rest}".strip()):
                series[name].append(float(family.samples[0].value))
        except (ValueError, IndexError):
            continue
    values = {}
    for signal in SIGNALS:
        if found := next((series[name] for name in signal.exporter_names if series[name]), None):
            values[signal] = signal.combine(found)
    return {signal: value for signal, value in values.items() if math.isfinite(value)}
