"""The nightly file: its shape, and every check that needs no traffic."""

import dataclasses
import glob
import json
import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from loadgen.scenario import BUILT_IN
from loadgen.target import parse_url
from reports.analysis.nights import JobKind
from reports.analysis.trends import MIN_NIGHTLY_CHANGE_MS
from telemetry.errors import BadInput
from telemetry.files.config import Strict, read_toml
from telemetry.files.text import open_bytes
from telemetry.files.times import parse_date_order, parse_zone
from telemetry.importers.formats.nginx_fields import compile_format
from telemetry.importers.table_rows import parse_mapping
from telemetry.names import NAME_CHARS
from telemetry.records import RunSource
from telemetry.slo import parse_slo
from telemetry.units import parse_duration_s, parse_share
from tidegauge.load import Duration, Load
from tidegauge.workflows.checking import CheckPlan, plan_check
from tidegauge.workflows.importing import open_prometheus
from tidegauge.workflows.load_tests.ceiling import CeilingPlan, plan_ceiling
from tidegauge.workflows.load_tests.grid import GridFlags, plan_grid
from tidegauge.workflows.load_tests.planning import Planned, plan_load
from tidegauge.workflows.targets import NAMED_KEYS, target_url, with_named_target
from tidegauge.workflows.webhook import Webhook

Name = Annotated[str, msgspec.Meta(pattern=rf"^\w[{NAME_CHARS}.-]{{0,59}}$")]


def _default(field: "dataclasses.Field[Any]") -> Any:
    return [] if field.default_factory is list else field.default


# The jobs declare these fields of Load themselves, with other types or defaults.
_DECLARED_BY_JOBS = ("name", "scenario", "target", "seed", "extra_body", "users")
_LoadKeys: Any = msgspec.defstruct(
    "_LoadKeys",
    [
        (field.name, field.type, _default(field))
        for field in dataclasses.fields(Load)
        if field.name not in _DECLARED_BY_JOBS
    ],
    bases=(Strict,),
    kw_only=True,
)


class LoadJob(_LoadKeys, kw_only=True):  # type: ignore[misc,call-arg]
    """Takes every load flag, as a key."""

    kind: ClassVar[JobKind]
    name: Name
    target: str = ""
    simulator: Literal["gb10", "fpga"] | None = None
    simulator_speed: Annotated[float, msgspec.Meta(gt=0)] = 1
    seed: int = 1  # the same traffic every night
    extra_body: dict[str, Any] | None = None

    def load(self, **overrides: Any) -> Load:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(Load)}
        fields["extra_body"] = json.dumps(self.extra_body) if self.extra_body else None
        return Load(**fields | overrides)


class RunJob(LoadJob, kw_only=True):  # type: ignore[call-arg]
    kind: ClassVar[JobKind] = JobKind.RUN
    scenario: str
    users: int | None = None


class GridJob(LoadJob, kw_only=True):  # type: ignore[call-arg]
    kind: ClassVar[JobKind] = JobKind.GRID
    scenario: ClassVar[str] = "synthetic"
    depth: list[int] = []
    users: list[int] = []
    repeats: int | None = None
    profile: str | None = None

    def plan(self, load: Load) -> Planned:
        return plan_grid(load, GridFlags(self.depth, self.users, self.repeats, self.profile))


class CheckJob(LoadJob, kw_only=True):  # type: ignore[call-arg]
    kind: ClassVar[JobKind] = JobKind.CHECK
    scenario: ClassVar[str] = "check"
    users: int | None = None
    depth: list[int] = []
    cases: str | None = None
    against: str | None = None  # by default, the first night of its baseline

    def plan(self, load: Load) -> CheckPlan:
        return plan_check(load, self.depth, self.cases, self.against)


class CeilingJob(RunJob, kw_only=True):  # type: ignore[call-arg]
    kind: ClassVar[JobKind] = JobKind.CEILING
    steps: list[float] = []
    step_duration: Duration = "20s"
    max_step_duration: Duration | None = None
    max_load: float | None = None

    def plan(self, load: Load) -> CeilingPlan:
        return plan_ceiling(load, self.steps, self.step_duration, self.max_step_duration, self.max_load)


class LogsJob(Strict, kw_only=True):
    name: Name
    files: list[str] = []
    prometheus: str | None = None
    slo: list[str] = []
    target: str | None = None
    timezone: str | None = None
    date_order: str | None = None
    map: list[str] = []
    log_format: str | None = None
    host: str | None = None

    def paths(self) -> list[str]:
        found = {pattern: sorted(glob.glob(pattern)) for pattern in self.files}  # noqa: PTH207  (absolute patterns)
        if missing := [pattern for pattern, paths in found.items() if not paths]:
            raise BadInput(f"No file matches {missing[0]}.")
        return [path for paths in found.values() for path in paths]


class NightConfig(Strict):
    store: str = "tidegauge.duckdb"
    output: str = "nightly"
    deadline: Duration = "4h"
    min_change: str = "10%"
    min_change_ms: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = MIN_NIGHTLY_CHANGE_MS
    keep_raw: Duration | None = None
    webhook_env: str | None = None  # a webhook's URL is a secret
    traffic_slo: list[str] = []
    run: list[RunJob] = []
    ceiling: list[CeilingJob] = []
    grid: list[GridJob] = []
    check: list[CheckJob] = []
    logs: list[LogsJob] = []

    @property
    def load_jobs(self) -> list[LoadJob]:
        return [*self.check, *self.run, *self.ceiling, *self.grid]

    @property
    def jobs(self) -> list[LoadJob | LogsJob]:
        return [*self.load_jobs, *self.logs]


def read_config(path: Path) -> NightConfig:
    """Paths in it count from the file's own folder, since cron's is anybody's guess."""
    config, folder = read_toml(path, NightConfig), path.absolute().parent
    config.store, config.output = str(folder / config.store), str(folder / config.output)
    jobs, place = config.jobs, ""
    names = [job.name for job in jobs]
    try:
        if not (jobs or config.traffic_slo):
            raise BadInput(
                "there is nothing to do. Add traffic_slo, or a [[run]], [[ceiling]], [[grid]], [[check]] or "
                "[[logs]] table."
            )
        parse_duration_s(config.deadline, "deadline")
        parse_duration_s(config.keep_raw or 0, "keep_raw")
        parse_share(config.min_change, "min_change")
        list(map(parse_slo, config.traffic_slo))
        if config.webhook_env:
            Webhook(config.webhook_env, "webhook_env")
        for job in jobs:
            place = f", '{job.name}'"
            if names.count(job.name) > 1:
                raise BadInput("two tables have this name. Rename one.")
            if isinstance(job, LogsJob):
                _check_logs(job, folder)
            else:
                _check_load(job, folder)
    except BadInput as error:
        raise BadInput(f"{path}{place}: {error}") from None
    return config


def _check_logs(job: LogsJob, folder: Path) -> None:
    if not job.files and not job.prometheus:
        raise BadInput("give files, or a prometheus URL, or both.")
    if job.prometheus:
        open_prometheus(job.prometheus, "prometheus")
    job.files = [os.path.join(glob.escape(str(folder)), pattern) for pattern in job.files]  # noqa: PTH118
    list(map(parse_slo, job.slo))
    parse_zone(job.timezone or "UTC")
    parse_date_order(job.date_order)
    parse_mapping(job.map)
    if job.log_format:
        compile_format(job.log_format)
    if job.target:
        job.target = target_url(job.target, folder)
        parse_url(job.target)


def _check_load(job: LoadJob, folder: Path) -> None:
    if bool(job.target) == bool(job.simulator):
        raise BadInput('give either a target, or simulator = "gb10" or "fpga".')
    if job.scenario not in BUILT_IN and "." in job.scenario:
        job.scenario = str(folder / job.scenario)
    filled = with_named_target(job.load(), RunSource(job.kind), folder)
    for key in NAMED_KEYS:
        setattr(job, key, getattr(filled, key))
    for key in ("trace", "ca_cert", "tokenizer", "cases"):
        if file := getattr(job, key, None):
            with open_bytes(folder / file):
                setattr(job, key, str(folder / file))
    load = job.load(target=job.target or f"{'ws' if job.simulator == 'fpga' else 'http'}://127.0.0.1")
    if isinstance(job, CeilingJob | GridJob | CheckJob):
        job.plan(load)
    else:
        plan_load(load)
