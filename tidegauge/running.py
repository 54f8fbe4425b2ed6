"""`tidegauge run`."""

import math
from pathlib import Path
from typing import Any

from tidegauge.load import DEFAULT_STORE, Load
from tidegauge.planning import plan_load
from tidegauge.session import Session, get_ready, hire


def run(
    load: Load, store: str | Path = DEFAULT_STORE, *, progress: bool = False, time_limit_s: float = math.inf
) -> dict[str, Any]:
    """Send the load, store every request, and return what `report --json` prints."""
    planned, store = plan_load(load), Path(store)
    plan = planned.plan
    with hire(load, max(stage.end for stage in plan.stages) if plan.model == "users" else None) as crew:
        get_ready(planned, store, crew)
        session = Session(planned, store, crew, "run", time_limit_s=time_limit_s)
        with session.started(show=progress):
            while not session.over:
                session.follow()
        if session.error and not (crew.master_died and session.stats.run):
            raise session.error

    from tidegauge.reporting import report  # DuckDB loads only once the crew is under way

    figures = report(session.run.run_id, store)
    figures["notes"] += [str(session.error)] if session.error else []
    return figures


def verdict_of(figures: dict[str, Any]) -> str:
    """Pass, fail or unknown. A run that broke off, or had no ok request, measured nothing for certain."""
    sound = figures["run"]["status"] != "interrupted" and figures["outcomes"].get("ok")
    return "fail" if figures["verdict"] == "fail" else (figures["verdict"] or "pass") if sound else "unknown"
