"""Which way a figure has moved."""

from enum import StrEnum

from telemetry.metrics import Metric


class ChangeVerdict(StrEnum):
    WORSE = "worse"
    BETTER = "better"
    SAME = "same"
    UNKNOWN = "unknown"
    CREEPING = "creeping"  # only over many nights

    @classmethod
    def of_real_change(cls, metric: Metric, change: float) -> "ChangeVerdict":
        return cls.BETTER if metric.is_improved_by(change) else cls.WORSE
