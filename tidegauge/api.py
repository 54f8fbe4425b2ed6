"""The public functions. Each takes the store's path, and returns what its command prints with `--json`.

Each imports its workflow when it is called. A load test starts Locust's processes first, so that they and DuckDB load
side by side.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from telemetry.metrics import MIN_CHANGE
from tidegauge.load import DEFAULT_STORE, Duration, Load


def _as_json(result: object) -> dict[str, Any]:
    from reports.to_json import to_json

    return dict(to_json(result))


def run(
    load: Load, store: str | Path = DEFAULT_STORE, *, progress: bool = False, time_limit_s: float = math.inf
) -> dict[str, Any]:
    """Send the load, store every request, and report on it."""
    from tidegauge.workflows.load_tests.run import run_load

    return _as_json(run_load(load, Path(store), progress=progress, time_limit_s=time_limit_s))


def ceiling(
    load: Load,
    store: str | Path = DEFAULT_STORE,
    *,
    steps: Sequence[float] = (),
    step_duration: Duration = "20s",
    max_step_duration: Duration | None = None,
    max_load: float | None = None,
    against: str | None = None,
    progress: bool = False,
    time_limit_s: float = math.inf,
) -> dict[str, Any]:
    """Find how much load the target can take. `load.rate` makes the levels rates; else they are users."""
    from tidegauge.workflows.load_tests.ceiling import plan_ceiling, run_ceiling

    plan = plan_ceiling(load, steps, step_duration, max_step_duration, max_load)
    return _as_json(run_ceiling(plan, Path(store), against=against, progress=progress, time_limit_s=time_limit_s))


def grid(
    load: Load,
    store: str | Path = DEFAULT_STORE,
    *,
    depth: Sequence[int] = (),
    users: Sequence[int] = (),
    repeats: int | None = None,
    profile: str | None = None,
    progress: bool = False,
    time_limit_s: float = math.inf,
) -> dict[str, Any]:
    """Prefill and decode speed by context depth and users. `load.scenario` is not used."""
    from tidegauge.workflows.load_tests.grid import GridFlags, plan_grid, run_grid

    planned = plan_grid(load, GridFlags(depth, users, repeats, profile))
    return _as_json(run_grid(planned, Path(store), progress=progress, time_limit_s=time_limit_s))


def check(
    load: Load,
    store: str | Path = DEFAULT_STORE,
    *,
    against: str | None = None,
    cases: str | Path | None = None,
    depth: Sequence[int] = (),
    progress: bool = False,
    time_limit_s: float = math.inf,
) -> dict[str, Any]:
    """Whether the target still gives right answers. `load.scenario` is not used."""
    from tidegauge.workflows.checking import plan_check, run_check

    plan = plan_check(load, depth, cases, against)
    return _as_json(run_check(plan, Path(store), progress=progress, time_limit_s=time_limit_s))


def predict(
    load: Load,
    store: str | Path = DEFAULT_STORE,
    *,
    fit: Sequence[str],
    was: Sequence[str] = (),
    set: Sequence[str] = (),
    progress: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """What that load would get from the server that `fit` measured. Nothing is sent, so `load.target` is not used."""
    from reports.prediction_json import predictions_json
    from tidegauge.workflows.predicting.predict import predict

    return predictions_json(predict(load, Path(store), fit, was, set, progress))


def report(
    run: str | None = None,
    store: str | Path = DEFAULT_STORE,
    *,
    slo: Sequence[str] = (),
    since: str | None = None,
    until: str | None = None,
    model: str | None = None,
) -> dict[str, Any]:
    """A run's figures. Without `slo`, the run's own SLOs are judged."""
    from tidegauge.workflows.reporting import read_report

    return _as_json(read_report(run, Path(store), slo, since, until, model=model)[0])


def postmortem(
    run: str | None = None,
    store: str | Path = DEFAULT_STORE,
    *,
    since: str | None = None,
    until: str | None = None,
    threshold: Sequence[str] = (),
    model: str | None = None,
) -> dict[str, Any]:
    """What happened in a run, or (with `since` and no run) in a span of time across runs."""
    from tidegauge.workflows.judging import open_diagnosis

    with open_diagnosis(run, Path(store), since, until, threshold, model) as diagnosis:
        return _as_json(diagnosis)


def explain(request_or_session_id: str, store: str | Path = DEFAULT_STORE) -> dict[str, Any]:
    """Where the time of one request or session went."""
    from tidegauge.workflows.judging import read_explanation

    return _as_json(read_explanation(request_or_session_id, Path(store)))


def compare(
    a: str, b: str, store: str | Path = DEFAULT_STORE, *, min_change: float = MIN_CHANGE, model: str | None = None
) -> dict[str, Any]:
    """The verdict is of `b` against `a`."""
    from tidegauge.workflows.judging import read_comparison

    return _as_json(read_comparison(a, b, Path(store), min_change, model))


def sql(query: str, store: str | Path = DEFAULT_STORE) -> list[dict[str, Any]]:
    """The rows of one reading statement."""
    from tidegauge.workflows.reporting import run_query

    return run_query(query, Path(store))[1]


def import_files(
    files: Sequence[str | Path],
    store: str | Path = DEFAULT_STORE,
    *,
    into: str | None = None,
    name: str | None = None,
    tag: Sequence[str] = (),
    target: str | None = None,
    timezone: str | None = None,
    date_order: str | None = None,
    columns: Sequence[str] = (),
    log_format: str | None = None,
    keep_addresses: bool = False,
    progress: Callable[[str], None] = lambda _: None,
    host: str | None = None,
    prometheus: str | None = None,
    since: str | None = None,
    until: str | None = None,
) -> dict[str, Any]:
    """All the files go into one run, or none does."""
    from tidegauge.workflows.importing import ImportFlags, import_into_store

    flags = ImportFlags(
        into=into, name=name, tags=tag, target=target, timezone=timezone, date_order=date_order, columns=columns,
        log_format=log_format, keep_addresses=keep_addresses, host=host, prometheus=prometheus, since=since,
        until=until,
    )  # fmt: skip
    return _as_json(import_into_store(files, Path(store), flags, progress))


def nightly(
    config: str | Path, store: str | Path | None = None, *, accept: bool | Sequence[str] = False, progress: bool = False
) -> dict[str, Any]:
    """Run the night's jobs, and judge them against earlier nights.

    With `accept`, tonight becomes the baseline: of every job, or of those that it names.
    """
    from tidegauge.workflows.nightly.night import run_night

    return _as_json(run_night(Path(config), Path(store) if store else None, accept=accept, progress=progress))
