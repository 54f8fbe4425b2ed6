"""Predictions as the JSON that is released. It is apart from `to_json.py`, which must not load SciPy."""

import math

from perfmodel.estimates import HEADLINES, Estimate
from perfmodel.settings import KEYS
from reports.analysis.prediction.choice import Prediction, Predictions
from reports.documents.prediction import (
    choice_sentence,
    extrapolation_words,
    grid_command,
    prediction_warnings,
    server_flags,
)
from reports.to_json import JsonObject, attributes, to_json


def predictions_json(found: Predictions) -> JsonObject:
    def settings(prediction: Prediction) -> JsonObject:
        return attributes(prediction.settings, *dict.fromkeys((*KEYS, *found.varied)))

    def figure(estimate: Estimate) -> JsonObject:
        """A percentile that falls on a failure is infinite, which JSON cannot say."""
        return {name: v if v is None or math.isfinite(v) else None for name, v in to_json(estimate).items()}

    fitted, chosen = found.fitted, found.choice.chosen
    return {
        "verdict": to_json(found.verdict),
        "recommended": chosen and settings(chosen),
        "recommended_flags": chosen and server_flags(found, chosen.settings),
        "summary": choice_sentence(found),
        "predictions": [
            {
                "settings": settings(p),
                "run_id": p.run.run_id,
                "verdict": to_json(p.verdict),
                "extrapolated": extrapolation_words(p),
                **{name: figure(p.figures[name]) for name in HEADLINES},
                "headroom": figure(p.headroom) | {"at_least": p.is_headroom_a_floor},
                "slos": [{"rule": rule, "verdict": v.value, **figure(p.figures[rule])} for rule, v in p.slos.items()],
                **attributes(p, "requests", "failed"),
            }
            for p in found.predictions
        ],
        "fit": {
            "runs": [run.run_id for run in fitted.runs],
            **attributes(fitted, "model", "requests", "bases"),
            "settings": to_json(fitted.fit.settings),
            "cost": fitted.fit.cost._asdict(),
            "held_out": {
                miss.span.name.lower(): attributes(miss, "readings", "median", "p90") for miss in fitted.fit.misses
            },
        },
        "grid_command": grid_command(found),
        "warnings": list(prediction_warnings(found)),
    }
