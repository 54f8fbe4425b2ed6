"""How far a prediction was from a real run."""

import msgspec

from perfmodel.estimates import HEADLINES, Estimate
from telemetry.figures.scope import Scope
from telemetry.figures.totals import output_tokens_per_s
from telemetry.metrics import Timing
from telemetry.records import Run
from telemetry.sql import TIMED, percentile
from telemetry.store.db import Db


class PredictionError(msgspec.Struct):
    figure: str
    predicted: Estimate
    measured: float
    error: float  # the prediction's, as a share of what was measured
    is_within: bool  # whether the measured value lies in the prediction's interval


def measured_headline(db: Db, real: Scope, name: str) -> float | None:
    metric, percent = HEADLINES[name]
    if not isinstance(metric, Timing):
        return output_tokens_per_s(db, real)
    value_ms: float | None = db.value(f"SELECT {percentile(metric.sql, percent)} FROM {real.requests} WHERE {TIMED}")
    return value_ms


def prediction_errors(db: Db, predicted: Run, real: Scope) -> list[PredictionError]:
    found = []
    for name, estimate in msgspec.convert((predicted.settings or {}).get("predicted", {}), dict[str, Estimate]).items():
        measured = measured_headline(db, real, name)
        if measured and estimate.value is not None:
            is_within = (estimate.low or 0) <= measured <= (estimate.high or 0)
            found.append(PredictionError(name, estimate, measured, estimate.value / measured - 1, is_within))
    return found
