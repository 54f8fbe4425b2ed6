"""`tidegauge run`."""

import math
from pathlib import Path
from typing import Any

from tidegauge.load import DEFAULT_STORE, Load
from tidegauge.planning import plan_load
from tidegauge.session import conducted


def run(
    load: Load, store: str | Path = DEFAULT_STORE, *, progress: bool = False, time_limit_s: float = math.inf
) -> dict[str, Any]:
    """Send the load, store every request, and return what `report --json` prints."""
    planned, store = plan_load(load), Path(store)
    plan = planned.plan
    most_users = max(stage.end for stage in plan.stages) if plan.model == "users" else None
    with conducted(planned, store, "run", most_users, progress, time_limit_s) as session:
        pass  # the plan steers it

    from tidegauge.reporting import report  # DuckDB loads only once the crew is under way

    figures = report(session.run.run_id, store)
    figures["notes"] += [str(session.error)] if session.error else []
    return figures


def verdict_of(figures: dict[str, Any]) -> str:
    """Pass, fail or unknown. A run that broke off, or had no ok request, measured nothing for certain."""
    sound = figures["run"]["status"] != "interrupted" and figures["outcomes"].get("ok")
    return "fail" if figures["verdict"] == "fail" else (figures["verdict"] or "pass") if sound else "unknown"
