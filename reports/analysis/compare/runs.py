"""Two stored runs, or two ceilings, side by side."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from reports.analysis.capacity.results import Ceiling, Step
from reports.analysis.capacity.stored import stored_ceiling
from reports.analysis.compare.changes import (
    Change,
    ceiling_change,
    changes,
    downtime_change,
    overall,
    overall_of_all,
    repeated_change,
)
from reports.analysis.compare.paired import Pairing, paired
from reports.analysis.compare.predicted import PredictionError, prediction_errors
from reports.analysis.compare.verdict import ChangeVerdict
from reports.analysis.grid import Grid, stored_grid
from reports.analysis.verdicts import RunProblem, RunVerdict, judge_rows, own_slos
from telemetry.errors import BadInput
from telemetry.figures.models import for_model, services
from telemetry.figures.scope import Scope, is_pruned
from telemetry.figures.time_blocks import cut_into_blocks
from telemetry.figures.totals import cached_share, kinds, output_tokens_per_s
from telemetry.metrics import (
    CEILING,
    DOWNTIME,
    ERROR_SHARE,
    LATENCY,
    MIN_CHANGE,
    PREFILL_SPEED,
    TPOT,
    TTFT,
    Share,
    cell_metric,
)
from telemetry.records import LoadModel, Run, RunSource, RunStatus
from telemetry.service.timeline import timeline_of
from telemetry.store.db import Db
from telemetry.store.kept import kept_report

# Settings that make the traffic what it is. Others, such as the target or the model, are what is being compared.
WORKLOAD = (
    "scenario", "load_model", "users", "rate", "arrivals", "prompt_tokens", "output_tokens", "mix", "stages",
    "extra_body", "trace_checksum", "speed", "copies", "steps",
)  # fmt: skip
# These shape the traffic too. They cannot join the list above, because the key of a night's history is made from it.
ADDED_WORKLOAD = ("api", "no_stream", "locust_option", "load_changes")
_COMPARED_BY_KIND = (*(timing.percentile(50) for timing in (LATENCY, TTFT, TPOT)), ERROR_SHARE)
_MOST_KINDS = 10
_SAME_CACHED_SHARE = 0.05  # if the shares of cached prompt tokens differ by more, prefill speeds are not judged
_SAME_MIX_SHARE = 0.02  # if a larger share of the traffic moved between models, the times of the whole are not judged
_MOSTLY_DOWN = {RunProblem.NONE_SUCCEEDED, RunProblem.MOSTLY_FAILED}
# Settings that do not matter, or that are shown elsewhere.
_UNREMARKABLE = {"name", "notes", "tag", "duration", "warmup", "timeout", "grace", "predicted", "surely_met"}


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
    own_verdicts: tuple[RunVerdict, RunVerdict]  # of A and of B, each by itself
    pruned: tuple[bool, bool]  # whether rows that would have been compared are gone
    ceilings: tuple[Ceiling, Ceiling] | None
    slos_differ: bool
    common_steps: tuple[Step, Step] | None  # where two ceilings' other figures come from
    by_kind: dict[str, list[Change]] = field(default_factory=dict)
    by_model: dict[str, list[Change]] = field(default_factory=dict)
    has_mix_changed: bool = False  # of models, which moves every time of the whole
    grids: tuple[Grid, Grid] | None = None
    pairing: Pairing | None = None  # if both sent the same requests
    prediction_errors: list[PredictionError] = field(default_factory=list)  # if just one of them is a prediction

    @property
    def server_changes(self) -> dict[str, tuple[str, str]] | None:
        return changed_facts(self.a.server, self.b.server)


def changed_facts(a: Mapping[str, str] | None, b: Mapping[str, str] | None) -> dict[str, tuple[str, str]] | None:
    """Only facts that both sides have count, since a page may have failed to load. None if they share none."""
    if not (a and b and a.keys() & b.keys()):
        return None
    return {name: (a[name], b[name]) for name in a if name in b and a[name] != b[name]}


def compare_runs(db: Db, a: Run, b: Run, min_change: float = MIN_CHANGE, model: str | None = None) -> Comparison:
    for source in (RunSource.CEILING, RunSource.GRID):
        if (a.source is source) != (b.source is source):
            raise BadInput(f"One of these is a {source} and the other is not. Compare two runs, or two {source}s.")
    if a.source is RunSource.GRID:
        return _compare_grids(stored_grid(db, a), stored_grid(db, b), min_change)
    differing = _differing_settings(a, b)
    scopes = [Scope.of(a), Scope.of(b)]
    found: list[Change] = []
    workload = _workload_among(differing)
    ceilings, steps, slos_differ = None, None, False
    if a.source is RunSource.CEILING:
        ceilings = stored_ceiling(db, a), stored_ceiling(db, b)
        slos_differ = sorted(a.known_settings.slo) != sorted(b.known_settings.slo)
        change = ceiling_change(*ceilings, min_change)
        found.append(replace(change, verdict=None) if slos_differ else change)
        steps = _common_steps(*ceilings)
        # Two ceilings with no step in common are left with no scopes, so only their levels are compared.
        scopes = [
            scope.within(step.start.timestamp(), step.end.timestamp())
            for scope, step in zip(scopes, steps or (), strict=False)
        ]
    own = (RunVerdict(None, []), RunVerdict(None, []))
    pruned = (False, False)
    by_kind: dict[str, list[Change]] = {}
    by_model: dict[str, list[Change]] = {}
    has_mix_changed = False
    pairing = None
    if scopes:
        # Under open load, or real traffic, throughput follows the demand.
        same_closed_load = not workload and a.known_settings.load_model is LoadModel.USERS
        in_a, in_b = (for_model(db, scope, model) for scope in scopes)
        scopes = [in_a, in_b]
        rates = [step.output_tokens_per_s for step in steps] if steps else [output_tokens_per_s(db, s) for s in scopes]
        blocks_a, blocks_b = (cut_into_blocks(db, scope, rate) for scope, rate in zip(scopes, rates, strict=True))
        found += changes(blocks_a, blocks_b, min_change, same_closed_load)
        cached_a, cached_b = (cached_share(db, scope) or 0 for scope in scopes)
        if workload or abs(cached_a - cached_b) > _SAME_CACHED_SHARE:  # a shorter prefill is slower for each token
            found = [replace(c, verdict=None) if c.metric == PREFILL_SPEED.percentile(50) else c for c in found]
        by_kind, by_model = _by_kind(db, in_a, in_b, min_change), _by_model(db, in_a, in_b, min_change)
        if _have_the_same_arrivals(a, b, workload) and (pairing := paired(db, in_a, in_b, found, min_change)):
            found = pairing.with_trade_off(pairing.changes)
            by_kind = {kind: pairing.with_trade_off(own) for kind, own in by_kind.items()}
        if has_mix_changed := _has_mix_changed(db, in_a, in_b):
            found = [change if isinstance(change.metric, Share) else replace(change, verdict=None) for change in found]
        pruned = (is_pruned(db, in_a), is_pruned(db, in_b))
        if not any(pruned) and all(db.exists(f"FROM {scope.requests}") for scope in scopes):
            found.append(downtime_change(timeline_of(db, in_a), timeline_of(db, in_b), min_change))
        else:
            found.append(Change(DOWNTIME, None, None))
        own = (_own_verdict(db, a, in_a), _own_verdict(db, b, in_b))
    has_data = any(change.metric is ERROR_SHARE or (change.metric is CEILING and change.change) for change in found)
    deciding = [*found, *itertools.chain(*by_model.values())] if has_mix_changed else found
    verdict = _worse_if_any_part_is(overall(deciding), [*by_kind.values(), *by_model.values()])
    # When most of B's requests fail, the few that it answers may well be fast. That can only count against it.
    is_b_down = verdict is not ChangeVerdict.WORSE and not _MOSTLY_DOWN.isdisjoint(own[1].problems)
    measured = has_data and _are_sound(own) and not is_b_down
    return Comparison(
        a=a,
        b=b,
        verdict=verdict if measured else ChangeVerdict.UNKNOWN,
        measured=measured,
        changes=found,
        min_change=min_change,
        settings_that_differ=differing,
        workload_differences=workload,
        own_verdicts=own,
        pruned=pruned,
        ceilings=ceilings,
        slos_differ=slos_differ,
        common_steps=steps,
        by_kind=by_kind,
        by_model=by_model,
        has_mix_changed=has_mix_changed,
        pairing=pairing,
        prediction_errors=_prediction_errors(db, a, b, scopes),
    )


def _prediction_errors(db: Db, a: Run, b: Run, scopes: list[Scope]) -> list[PredictionError]:
    if a.is_predicted == b.is_predicted:
        return []
    return prediction_errors(db, a, scopes[1]) if a.is_predicted else prediction_errors(db, b, scopes[0])


def _have_the_same_arrivals(a: Run, b: Run, workload_differences: list[str]) -> bool:
    """A trace's clock fixes them, and so does a seed under open load."""
    if workload_differences or a.source not in (RunSource.RUN, RunSource.PREDICT):
        return False
    model = a.known_settings.load_model
    return model is LoadModel.TRACE or (model is LoadModel.RATE and a.seed == b.seed)


def _own_verdict(db: Db, run: Run, scope: Scope) -> RunVerdict:
    """One side's verdict by itself. A ceiling misses its SLOs on purpose, so they are left out for it."""
    if kept_report(db, run.run_id):
        return RunVerdict(None, [])
    return judge_rows(db, run, scope, [] if run.source is RunSource.CEILING else own_slos(run))


def _grid_verdict(grid: Grid) -> RunVerdict:
    found = {
        RunProblem.INTERRUPTED: grid.run.status is RunStatus.INTERRUPTED,
        RunProblem.GENERATOR_LIMITED: grid.generator_limited,
    }
    return RunVerdict(grid.verdict, [problem for problem, is_found in found.items() if is_found])


def _are_sound(verdicts: Iterable[RunVerdict]) -> bool:
    """Whether the figures are the server's, and all of them. A server that fails is a sound finding."""
    return all(problem in _MOSTLY_DOWN for verdict in verdicts for problem in verdict.problems)


def _workload_among(differing: Mapping[str, object]) -> list[str]:
    return [key for key in (*WORKLOAD, *ADDED_WORKLOAD, "source") if key in differing]


def _changes_of_a_part(db: Db, a: Scope, b: Scope, min_change: float) -> list[Change]:
    """Medians and failures only: every figure of every kind or model would raise too many false alarms."""
    blocks_a, blocks_b = (cut_into_blocks(db, scope, None) for scope in (a, b))
    return [c for c in changes(blocks_a, blocks_b, min_change, False) if c.metric in _COMPARED_BY_KIND]


def _by_kind(db: Db, a: Scope, b: Scope, min_change: float) -> dict[str, list[Change]]:
    in_a, in_b = kinds(db, a), kinds(db, b)
    shared = [kind for kind in in_a if kind in in_b][:_MOST_KINDS] if len({*in_a, *in_b}) > 1 else []
    parts = {kind: (replace(a, kind=kind), replace(b, kind=kind)) for kind in shared}
    return {
        kind: _changes_of_a_part(db, *sides, min_change)
        for kind, sides in parts.items()
        if not _has_mix_changed(db, *sides)
    }


def _by_model(db: Db, a: Scope, b: Scope, min_change: float) -> dict[str, list[Change]]:
    """Each model against itself. Two lone models are themselves what is being compared."""
    in_a, in_b = services(db, a), services(db, b)
    shared = {own.key for own in in_a.values()} & {own.key for own in in_b.values()}
    return {
        name: _changes_of_a_part(db, replace(a, service=own.key), replace(b, service=own.key), min_change)
        for name, own in max(in_a, in_b, key=len).items()
        if own.key in shared and max(len(in_a), len(in_b)) > 1
    }


def _has_mix_changed(db: Db, a: Scope, b: Scope) -> bool:
    shares_a, shares_b = (Counter({own.key: own.share for own in services(db, side).values()}) for side in (a, b))
    return bool(shares_a & shares_b) and sum((shares_a - shares_b).values()) > _SAME_MIX_SHARE


def _worse_if_any_part_is(verdict: ChangeVerdict, parts: Iterable[list[Change]]) -> ChangeVerdict:
    """A rare kind or model can get far worse without moving any figure of the whole."""
    is_worse = any(change.verdict is ChangeVerdict.WORSE for part in parts for change in part)
    return ChangeVerdict.WORSE if is_worse else verdict


def _compare_grids(a: Grid, b: Grid, min_change: float) -> Comparison:
    in_a, in_b = a.repeats_by_row(), b.repeats_by_row()
    found = [repeated_change(cell_metric(row), in_a[row], in_b[row], min_change) for row in in_a if row in in_b]
    own, differing = (_grid_verdict(a), _grid_verdict(b)), _differing_settings(a.run, b.run)
    measured = any(change.change is not None for change in found) and _are_sound(own)
    verdict = overall_of_all(found) if measured else ChangeVerdict.UNKNOWN
    return Comparison(
        a=a.run,
        b=b.run,
        verdict=verdict if b.is_whole or verdict is ChangeVerdict.WORSE else ChangeVerdict.UNKNOWN,
        measured=measured,
        changes=found,
        min_change=min_change,
        settings_that_differ=differing,
        workload_differences=_workload_among(differing),
        own_verdicts=own,
        pruned=(False, False),
        ceilings=None,
        slos_differ=False,
        common_steps=None,
        grids=(a, b),
    )


def _common_steps(a: Ceiling, b: Ceiling) -> tuple[Step, Step] | None:
    """Each side's step at the highest level that both ran, up to the higher of the two ceilings."""
    in_a, in_b = ({step.level: step for step in ceiling.steps} for ceiling in (a, b))
    if a.unit is not b.unit or not (common := sorted(in_a.keys() & in_b.keys())):
        return None
    level = max((level for level in common if level <= max(a.level or 0, b.level or 0)), default=common[0])
    return in_a[level], in_b[level]


def _differing_settings(a: Run, b: Run) -> dict[str, tuple[object, object]]:
    def settings(run: Run) -> dict[str, object]:
        own = {key: getattr(run, key) for key in ("source", "target", "model", "simulated", "version")}
        own["source"] = RunSource.RUN if run.is_predicted else run.source  # it stands for one
        return (run.settings or {}) | own | {f"tag {key}": value for key, value in (run.tags or {}).items()}

    left, right = settings(a), settings(b)
    keys = sorted((left.keys() | right.keys()) - _UNREMARKABLE)
    return {key: (left.get(key), right.get(key)) for key in keys if left.get(key) != right.get(key)}
