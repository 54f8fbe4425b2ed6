"""Two stored runs, or two ceilings, side by side."""

from dataclasses import dataclass, replace

from reports.analysis.capacity.results import Ceiling, Step
from reports.analysis.capacity.stored import stored_ceiling
from reports.analysis.compare.changes import Change, ChangeVerdict, ceiling_change, changes, downtime_change, overall
from telemetry.errors import BadInput
from telemetry.figures.generator import generator_figures
from telemetry.figures.outages import outages
from telemetry.figures.scope import Scope, is_pruned
from telemetry.figures.time_blocks import cut_into_blocks
from telemetry.figures.totals import output_tokens_per_s
from telemetry.metrics import CEILING, DOWNTIME, ERROR_SHARE, MIN_CHANGE
from telemetry.records import LoadModel, Run, RunSource
from telemetry.store.db import Db

# Settings that make the traffic what it is. Others, such as the target or the model, are what is being compared.
WORKLOAD = (
    "scenario", "load_model", "users", "rate", "arrivals", "prompt_tokens", "output_tokens", "mix", "stages",
    "extra_body", "trace_checksum", "speed", "copies", "steps",
)  # fmt: skip
ADDED_WORKLOAD = ("api", "no_stream", "locust_option")  # apart, since a night's history is keyed by the list above
_UNREMARKABLE = {"name", "notes", "tag", "duration", "warmup", "timeout", "grace"}  # or shown under another key


@dataclass(kw_only=True)
class Comparison:
    a: Run
    b: Run
    verdict: ChangeVerdict  # of B against A
    measured: bool  # whether both sides had figures of the server's to compare
    changes: list[Change]
    min_change: float
    settings_that_differ: dict[str, tuple[object, object]]
    workload_differences: list[str]  # those of them that change the traffic
    limited: tuple[bool, bool]  # whether the generator was the limit, in A and in B
    pruned: tuple[bool, bool]  # whether rows that would have been compared are gone
    ceilings: tuple[Ceiling, Ceiling] | None
    slos_differ: bool
    common_steps: tuple[Step, Step] | None  # where two ceilings' other figures come from


def compare_runs(db: Db, a: Run, b: Run, min_change: float = MIN_CHANGE) -> Comparison:
    if (a.source is RunSource.CEILING) != (b.source is RunSource.CEILING):
        raise BadInput("One of these is a ceiling and the other is not. Compare two runs, or two ceilings.")
    differing, scopes, found = _differing_settings(a, b), [Scope.of(a), Scope.of(b)], list[Change]()
    workload = [key for key in (*WORKLOAD, *ADDED_WORKLOAD, "source") if key in differing]
    ceilings, steps, slos_differ = None, None, False
    if a.source is RunSource.CEILING:
        ceilings = stored_ceiling(db, a), stored_ceiling(db, b)
        slos_differ = sorted(a.known_settings.slo) != sorted(b.known_settings.slo)
        change = ceiling_change(*ceilings, min_change)
        found.append(replace(change, verdict=None) if slos_differ else change)
        steps = _common_steps(*ceilings)
        scopes = [
            scope.within(step.start.timestamp(), step.end.timestamp())
            for scope, step in zip(scopes, steps or (), strict=False)
        ]
    limited = pruned = (False, False)
    if scopes:
        # Under open load, or real traffic, throughput follows the demand.
        same_closed_load = not workload and a.known_settings.load_model is LoadModel.USERS
        in_a, in_b = scopes
        rates = [step.output_tokens_per_s for step in steps] if steps else [output_tokens_per_s(db, s) for s in scopes]
        blocks_a, blocks_b = (cut_into_blocks(db, scope, rate) for scope, rate in zip(scopes, rates, strict=True))
        found += changes(blocks_a, blocks_b, min_change, same_closed_load)
        pruned = (is_pruned(db, in_a), is_pruned(db, in_b))
        if not any(pruned) and all(db.exists(f"FROM {scope.requests}") for scope in scopes):
            found.append(downtime_change(outages(db, in_a), outages(db, in_b), min_change))
        else:
            found.append(Change(DOWNTIME, None, None))
        limited = (bool(generator_figures(db, in_a).limited), bool(generator_figures(db, in_b).limited))
    has_data = any(change.metric is ERROR_SHARE or (change.metric is CEILING and change.change) for change in found)
    measured = has_data and not any(limited)
    return Comparison(
        a=a,
        b=b,
        verdict=overall(found) if measured else ChangeVerdict.UNKNOWN,
        measured=measured,
        changes=found,
        min_change=min_change,
        settings_that_differ=differing,
        workload_differences=workload,
        limited=limited,
        pruned=pruned,
        ceilings=ceilings,
        slos_differ=slos_differ,
        common_steps=steps,
    )


def _common_steps(a: Ceiling, b: Ceiling) -> tuple[Step, Step] | None:
    """At the highest level that both ran, up to the higher of the two ceilings."""
    in_a, in_b = ({step.level: step for step in ceiling.steps} for ceiling in (a, b))
    if a.unit is not b.unit or not (common := sorted(in_a.keys() & in_b.keys())):
        return None
    level = max((level for level in common if level <= max(a.level or 0, b.level or 0)), default=common[0])
    return in_a[level], in_b[level]


def _differing_settings(a: Run, b: Run) -> dict[str, tuple[object, object]]:
    def settings(run: Run) -> dict[str, object]:
        own = {key: getattr(run, key) for key in ("source", "target", "model", "simulated", "version")}
        return (run.settings or {}) | own | {f"tag {key}": value for key, value in (run.tags or {}).items()}

    left, right = settings(a), settings(b)
    keys = sorted((left.keys() | right.keys()) - _UNREMARKABLE)
    return {key: (left.get(key), right.get(key)) for key in keys if left.get(key) != right.get(key)}
