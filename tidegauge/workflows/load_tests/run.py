"""`tidegauge run`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from telemetry.records import LoadModel, RunSource
from tidegauge.load import Load
from tidegauge.workflows.load_tests.load_test import running_load_test
from tidegauge.workflows.load_tests.planning import plan_load
from tidegauge.workflows.targets import with_named_target

if TYPE_CHECKING:
    from reports.analysis.report import Report


def run_load(load: Load, store: Path, *, progress: bool = False, time_limit_s: float = math.inf) -> "Report":
    planned = plan_load(with_named_target(load, RunSource.RUN))
    plan = planned.plan
    most_users = max(stage.end for stage in plan.stages) if plan.model is LoadModel.USERS else None
    with running_load_test(planned, store, RunSource.RUN, most_users, progress, time_limit_s) as load_test:
        pass  # the plan steers it

    from tidegauge.workflows.reporting import read_report  # DuckDB loads only once Locust is under way

    report, _ = read_report(load_test.run.run_id, store)
    report.run_error = str(load_test.error) if load_test.error else None
    return report
