"""The limits that every step shares, and those that `--threshold` can change."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from reports.analysis.capacity.ceiling import FALL_SHARE
from telemetry.errors import BadInput, suggestion
from telemetry.service.spells import Limits
from telemetry.wire.pace import LUMP_TPOT_MS

FEWEST_TO_COMPARE = 3  # requests, for a median that one outlier cannot move
FEWEST_REQUESTS = 5  # for a pattern, or on each side of a comparison
FEWEST_TO_LEARN = 15  # requests, for a usual time
SAME_MOMENT_S = 5  # two machines' clocks may differ by this, so what is closer came together
LEAD_S = 120  # how long before a harm its cause may begin: a model must load, and a queue must build
APART_S = 300  # signs of one kind that are further apart are separate findings
_OF_SERVICE = Limits()


@dataclass(frozen=True)
class Thresholds:
    outage_s: float = _OF_SERVICE.outage_s
    hung_s: float = _OF_SERVICE.hung_s
    proxy_lag_s: float = 3
    loop_restarts: float = 3
    loop_gap_s: float = 1800
    bypass_requests: float = 10
    bypass_share: float = 0.1
    imbalance_ratio: float = 4
    sustained_s: float = 10
    slow_factor: float = 3
    least_factor: float = 1.7
    noticed_ms: float = 100
    stall_s: float = _OF_SERVICE.stall_s
    background_share: float = _OF_SERVICE.background_share
    knee_drop: float = FALL_SHARE
    kv_share: float = 0.95
    memory_share: float = 0.05
    clock_share: float = 0.6
    stuck_clock_mhz: float = 1200
    lump_tpot_ms: float = LUMP_TPOT_MS


def parse_thresholds(pairs: Sequence[str]) -> Thresholds:
    values, names = {}, [field.name for field in dataclasses.fields(Thresholds)]
    for pair in pairs:
        name, _, text = pair.partition("=")
        if name not in names:
            raise BadInput(f"--threshold: there is no threshold '{name}'. {suggestion(name, names)}")
        try:
            values[name] = float(text)
        except ValueError:
            values[name] = math.nan
        if not 0 < values[name] < 1e9:
            raise BadInput(f"--threshold {name} takes a number above zero, as in {name}={getattr(Thresholds, name):g}.")
    return Thresholds(**values)
