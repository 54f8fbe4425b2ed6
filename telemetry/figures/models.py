"""The models that a scope's requests were for."""

from dataclasses import replace
from typing import NamedTuple

from telemetry.errors import BadInput, suggestion
from telemetry.figures.scope import Scope
from telemetry.records import Run
from telemetry.service.spells import services_of
from telemetry.sql import SERVICE
from telemetry.store.db import Db

_MOST_MODELS = 20


class Service(NamedTuple):
    key: str  # for a scope
    share: float  # of the requests


def services(db: Db, scope: Scope) -> dict[str, Service]:
    """The busiest, by name: each model, or in a log that names none, each kind of API."""
    counts = db.tuples(f"SELECT {SERVICE}, count(*) FROM {scope.requests} GROUP BY 1 ORDER BY 2 DESC, 1")
    total, lanes = sum(count for _, count in counts), services_of([key for key, _ in counts])
    found: dict[str, Service] = {}
    for lane, (key, count) in zip(lanes[:_MOST_MODELS], counts, strict=False):
        found.setdefault(lane.name or key[1:] or "no model", Service(key, count / total))
    return found


def busiest_models(db: Db, scope: Scope) -> list[str]:
    named = f"SELECT model FROM {scope.requests} WHERE model != '' GROUP BY 1 ORDER BY count(*) DESC, 1"
    return [model for (model,) in db.tuples(f"{named} LIMIT {_MOST_MODELS}")]


def for_model(db: Db, scope: Scope, model: str | None) -> Scope:
    """The scope narrowed to the model that `--model` names, which some request must have asked for."""
    if model is None:
        return scope
    known = [name for (name,) in db.tuples(f"SELECT DISTINCT model FROM requests WHERE {scope.runs}") if name]
    if model not in known:
        advice = suggestion(model, known) if known else "These requests do not say which model they were for."
        raise BadInput(f"--model: no request was for '{model}'. {advice}")
    return replace(scope, model=model)


def scope_for_ceiling(db: Db, scope: Scope, ceiling: Run) -> Scope:
    """The real traffic that a ceiling is headroom for: that of its model, if it had one and the traffic has too."""
    models = {traffic.get("model") or ceiling.model for traffic in (ceiling.settings or {}).get("mix") or [{}]}
    own = replace(scope, model=models.pop() if len(models) == 1 else None)
    return own if own.model and db.exists(f"FROM {own.requests}") else scope
