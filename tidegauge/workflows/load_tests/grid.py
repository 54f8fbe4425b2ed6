"""`tidegauge grid`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from reports.analysis.grid import Grid, stored_grid
from telemetry.errors import BadInput, suggestion
from telemetry.grid import GridPlan
from telemetry.records import RunSource, ServerProtocol
from telemetry.store.access import reading_run
from tidegauge.load import Load
from tidegauge.workflows.load_tests.load_test import running_load_test
from tidegauge.workflows.load_tests.planning import Planned, plan_load
from tidegauge.workflows.targets import with_named_target

_USUAL = GridPlan(depths=[0, 4096, 16384], users=[1], prompt_tokens=2048, output_tokens=128, repeats=3)
PROFILES = {
    "arena": msgspec.structs.replace(_USUAL, depths=[0, 4096, 8192, 16384, 32768, 65535, 100000], users=[1, 2, 5, 10]),
    # Short and long contexts at few users and at many, which is what tells the costs of a step apart.
    "fit": GridPlan(depths=[0, 16384], users=[1, 4, 12, 32], prompt_tokens=1024, output_tokens=128, repeats=2),
}
_TIMEOUT = "10m"  # ten users' long prompts may wait for minutes
_TEMPLATE_TOKENS = 32  # around the two messages
_RANGES = {"--depth": (0, 10_000_000), "--users": (1, 1024), "--repeats": (1, 100), "--output-tokens": (2, 10_000_000)}
_MOST_CELLS = 500
_NOT_FOR_A_GRID = ("rate", "duration", "requests", "slo", "warmup", "no_stream", "remote_workers")


@dataclass(frozen=True)
class GridFlags:
    depths: Sequence[int] = ()
    users: Sequence[int] = ()
    repeats: int | None = None
    profile: str | None = None


def plan_grid(load: Load, flags: GridFlags) -> Planned:
    if flags.profile and flags.profile not in PROFILES:
        raise BadInput(f"--profile: there is no profile '{flags.profile}'. {suggestion(flags.profile, PROFILES)}")
    if given := [name for name in _NOT_FOR_A_GRID if getattr(load, name)]:
        raise BadInput(f"A grid sets its own load and has no SLO, so it takes no --{given[0].replace('_', '-')}.")
    load = with_named_target(load, RunSource.GRID)
    usual = PROFILES.get(flags.profile or "", _USUAL)
    grid = GridPlan(
        depths=sorted(set(flags.depths or usual.depths)),
        users=sorted(set(flags.users or usual.users)),
        prompt_tokens=usual.prompt_tokens if load.prompt_tokens is None else load.prompt_tokens,
        output_tokens=usual.output_tokens if load.output_tokens is None else load.output_tokens,
        repeats=usual.repeats if flags.repeats is None else flags.repeats,
    )
    _check_ranges(grid)
    sizes = replace(load, prompt_tokens=grid.prompt_tokens, output_tokens=grid.output_tokens)
    alone = replace(sizes, scenario="synthetic", users=1, workers=1, timeout=load.timeout or _TIMEOUT)
    planned = plan_load(alone, open_ended=True)
    if planned.plan.target.protocol is ServerProtocol.FPGA or not planned.plan.target.api.generates:
        raise BadInput(
            "A grid needs a server that streams replies to long prompts. Give an http:// target, and its chat API."
        )
    planned.load, planned.plan.grid = replace(planned.load, scenario=RunSource.GRID.value), grid
    return planned


def _check_ranges(grid: GridPlan) -> None:
    values = (grid.depths, grid.users, [grid.repeats], [grid.output_tokens])
    for (flag, (low, high)), given in zip(_RANGES.items(), values, strict=True):
        if wrong := [value for value in given if not low <= value <= high]:
            raise BadInput(f"{flag} has {wrong[0]}. It must be at least {low} and at most {high:,}.")
    if len(grid.depths) * len(grid.users) > _MOST_CELLS:
        raise BadInput(f"--depth and --users make over {_MOST_CELLS} cells, which is the limit.")


def _fit_to_context(planned: Planned) -> None:
    grid, target = planned.plan.grid, planned.plan.target
    assert grid
    room = (target.context_tokens or math.inf) - grid.prompt_tokens - grid.output_tokens - _TEMPLATE_TOKENS
    grid.too_deep = [depth for depth in grid.depths if depth > room]
    grid.depths = [depth for depth in grid.depths if depth <= room]
    if not grid.depths:
        raise BadInput(
            f"The model's context is {target.context_tokens:,} tokens, and no cell fits in it. "
            "Lower --depth, --prompt-tokens or --output-tokens."
        )
    planned.extra_settings["grid"] = msgspec.to_builtins(grid)


def run_grid(planned: Planned, store: Path, *, progress: bool = False, time_limit_s: float = math.inf) -> Grid:
    with running_load_test(planned, store, RunSource.GRID, 1, progress, time_limit_s, _fit_to_context) as load_test:
        pass  # the plan steers it
    with reading_run(store, load_test.run.run_id) as (db, run):
        return stored_grid(db, run)
